"""What a GPU would have to launch for the standard model's optimiser, counted without one."""

import jax
import numpy as np
import optax

import iccl_jax as iccl
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.training import optimizers
from iccl_jax._src.training.resolving import resolve
from iccl_jax._src.training.step import MOST_STEPS_AT_ONCE


def matrix_products(optimizer: optax.GradientTransformation, params: dict) -> int:
    """Counts them in the program for CUDA. A loop's body counts once."""
    state = jax.eval_shape(optimizer.init, params)
    traced = jax.jit(optimizer.update).trace(params, state, params)
    return traced.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.dot_general")


def main() -> None:
    params = abstract_params(resolve(iccl.TrainSettings(size="standard")).architecture)
    ours = matrix_products(optimizers.muon(optimizers.Rates(np.float32(1), np.int32(1))), params)
    plain = matrix_products(optax.contrib.muon(1.0), params["blocks"])
    print(f"Muon has {ours} matrix products, and {plain} where each matrix is taken apart")
    print(f"The host dispatches once in {MOST_STEPS_AT_ONCE} steps")


if __name__ == "__main__":
    main()
