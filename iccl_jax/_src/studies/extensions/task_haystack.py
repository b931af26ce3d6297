"""Task Haystack (Xu, Ye and Ren 2024) on a small language model."""

import dataclasses
import functools
from pathlib import Path

import xarray as xr

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm import haystack
from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.studies.language_models import run_language_model
from iccl_jax._src.studies.study import Context, Study

_FULL = LLMSettings(examples=(2,), queries=24, dtype="bfloat16")
_TINY = LLMSettings(examples=(1,), queries=2, draws=2)


def _run(context: Context, design: LLMSettings = _FULL) -> xr.Dataset:
    chosen = context.settings
    folder = str(chosen.haystack_tasks)
    if not Path(folder).expanduser().is_dir():
        raise InputError(
            f"`haystack_tasks` must be a folder of Task Haystack's tasks, but is {folder}."
        )
    return run_language_model(
        context,
        "task_haystack",
        dataclasses.replace(design, model=chosen.haystack_model, tasks=folder),
    )


STUDY = Study(
    **vars(haystack.EXHIBIT),
    run=_run,
    flags=("haystack_model", "haystack_tasks", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
    has_data=lambda settings: settings.haystack_tasks is not None,
)
