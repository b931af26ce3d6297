"""Theorem A.2 of Li et al. (2026): how pretraining takes one linear attention layer to
W* and V*.
"""

from iccl_jax._src.theory.pretraining import population_loss
from iccl_jax._src.training.layer import gradient_flow, initial_weights, train_layer

__all__ = ["gradient_flow", "initial_weights", "population_loss", "train_layer"]
