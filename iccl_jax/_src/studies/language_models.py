"""A language-model run as part of a study."""

import dataclasses
from pathlib import Path

import xarray as xr

from iccl_jax._src.llm.run import KIND, evaluate_llm
from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.storage import files
from iccl_jax._src.studies.study import Context, made_with


def run_language_model(context: Context, name: str, design: LLMSettings) -> xr.Dataset:
    """Returns the outcomes, with how they were made.

    The run is kept under the report's folder, and resumes.
    """
    settings = dataclasses.replace(design, seed=context.settings.seed)
    folder = context.folder / "runs" / name
    outcomes = evaluate_llm(folder, settings).outcomes
    stored = files.read_manifest(folder, KIND)["settings"]
    fingerprints = {
        settings.model: stored["model_fingerprint"],
        Path(settings.tasks).name: stored["data_fingerprint"],
    }
    return noted(
        made_with(outcomes, settings, fingerprints),
        f"The model is {settings.model}. {outcomes.attrs['note']}",
    )
