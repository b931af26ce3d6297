"""Every study of the report, in the page's order."""

import importlib

from iccl_jax._src.studies.study import Study

_NAMES = (
    "decomposition",
    "context_length",
    "similarity",
    "order",
    "forgetting",
    "train_length",
    "nonlinear",
    "error_peak",
    "language_model",
    "prior_forgetting",
    "loss_landscape",
    "layer_pretraining",
    "stopping_time",
    "remedies",
    "reminders",
    "predictors",
    "order_ranking",
    "resemblance",
    "training_loss",
    "model_quality",
    "model_size",
)
STUDIES: dict[str, Study] = {name: importlib.import_module(f"{__package__}.{name}").STUDY for name in _NAMES}
