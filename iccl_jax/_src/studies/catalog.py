"""Every study of the report, in the page's order."""

import importlib

from iccl_jax._src.report.page import Emphasis
from iccl_jax._src.studies.explanations import EXPLANATIONS
from iccl_jax._src.studies.study import Study

_MODULES = (
    "li2026.decomposition",
    "li2026.context_length",
    "li2026.similarity",
    "li2026.order",
    "li2026.forgetting",
    "li2026.train_length",
    "li2026.nonlinear",
    "li2026.error_peak",
    "li2026.language_model",
    "li2026.task_vectors",
    "extensions.task_haystack",
    "extensions.prompt_search",
    "lee2025.prior_forgetting",
    "lee2025.loss_landscape",
    "li2026.layer_pretraining",
    "extensions.stopping_time",
    "extensions.networks",
    "extensions.input_overlap",
    "extensions.class_streams",
    "extensions.robustness",
    "extensions.remedies",
    "extensions.frontier",
    "extensions.cues",
    "extensions.memory",
    "extensions.reminders",
    "extensions.recall",
    "extensions.recall_by_network",
    "extensions.language_model_recall",
    "extensions.lost_or_unused",
    "extensions.markov",
    "extensions.sine",
    "extensions.diversity",
    "extensions.predictors",
    "extensions.surrogates",
    "extensions.order_ranking",
    "extensions.resemblance",
    "li2026.training_loss",
    "li2026.training_effects",
    "extensions.model_quality",
    "li2026.model_size",
)
_LOADED = (importlib.import_module(f"iccl_jax._src.studies.{module}").STUDY for module in _MODULES)
STUDIES: dict[str, Study] = {study.name: study for study in _LOADED}
# The page opens with these studies' findings, in this order.
EMPHASIS = Emphasis(("recall", "lost_or_unused", "cues", "memory", "prompt_search"), EXPLANATIONS)
