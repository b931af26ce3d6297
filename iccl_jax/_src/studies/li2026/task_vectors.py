"""Section 5.2 of Li et al. (2026): are a language model's tasks nearly orthogonal inside it?"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.llm.experiment import Experiment, prepare
from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.measure.datasets import ci95, noted, summarized
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import Claim, Statement, magnitude
from iccl_jax._src.report.tables import Table, mean_cell, table_of
from iccl_jax._src.studies.study import Context, Study, made_with

_CONDITIONS = ("alone", "no_demonstrations")
_VECTORS = ("the activations", "what the demonstrations add")
_MOST_COSINE = 0.3
_FULL = LLMSettings(examples=(5,), queries=64, draws=32, controls=_CONDITIONS[1:], dtype="bfloat16")
_TINY = dataclasses.replace(_FULL, examples=(1,), queries=3, draws=3)
_ORTHOGONAL = Statement(
    "llm_tasks_are_orthogonal",
    "A language model's tasks are nearly orthogonal inside it: here, a cosine within "
    f"{_MOST_COSINE} of 0 over the middle third of its layers.",
    "Section 5.2",
)


def _last_tokens(experiment: Experiment) -> np.ndarray:
    """Returns `[conditions, tasks, draws, layers, width]`: the mean activations where the answer
    begins.
    """
    model: Any = experiment.model
    protocol = experiment.protocol
    found: Any = [[[None] * protocol.draws for _ in experiment.tasks] for _ in _CONDITIONS]
    for group in protocol.groups():
        if group.condition in _CONDITIONS:
            activations = [model.last_activations(prompt) for prompt in protocol.prompts(group)]
            found[_CONDITIONS.index(group.condition)][group.task][group.draw] = np.mean(
                activations, axis=0
            )
    return np.array(found, float)


def cosine_of_means(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For `[draws, ..., width]`.

    Only products of different draws count, as noise would lengthen both vectors.
    """

    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.sum(left.sum(axis=0) * right.sum(axis=0) - np.sum(left * right, axis=0), axis=-1)

    return product(first, second) / np.sqrt(product(first, first) * product(second, second))


def _jackknifed(vectors: np.ndarray) -> np.ndarray:
    """Returns the first two tasks' cosine as pseudo-values, `[draws, layers]`."""
    draws = vectors.shape[1]
    without_one = [cosine_of_means(*np.delete(vectors[:2], draw, axis=1)) for draw in range(draws)]
    return draws * cosine_of_means(*vectors[:2]) - (draws - 1) * np.array(without_one)


def _run(context: Context, design: LLMSettings = _FULL) -> xr.Dataset:
    chosen = context.settings
    settings = dataclasses.replace(
        design, model=chosen.language_model, tasks=chosen.text_tasks, seed=chosen.seed
    )
    experiment = prepare(settings)
    shown, bare = _last_tokens(experiment)
    cosines = np.array([_jackknifed(shown), _jackknifed(shown - bare)])
    coords = {"vector": list(_VECTORS), "layer": np.arange(cosines.shape[-1])}
    dataset = summarized(
        xr.Dataset({"cosine": (("vector", "replicate", "layer"), cosines)}, coords)
    )
    fingerprints = {settings.model: experiment.model.identity()["model_fingerprint"]}
    dataset = made_with(dataset, settings, fingerprints).assign_attrs(
        model=Path(settings.model).name
    )
    return noted(dataset, f"The model is {settings.model}.")


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    panel = axes[0, 0]
    for vector, color in zip(_VECTORS, style.PALETTE, strict=False):
        own = dataset.sel(vector=vector)
        style.draw_band(
            panel,
            own.layer,
            own.cosine,
            ci95(own, "cosine"),
            style.Look(vector.capitalize(), color, "o"),
        )
    panel.axhspan(
        -_MOST_COSINE, _MOST_COSINE, color=style.LIGHT_GREY, alpha=0.4, label="Nearly orthogonal"
    )
    panel.set(xlabel="layer", ylabel="cosine between the two tasks", ylim=(-0.4, 1.05))


def _middle(dataset: xr.Dataset) -> xr.Dataset:
    third = dataset.sizes["layer"] // 3
    cosines = dataset.cosine_replicates.isel(layer=slice(third, -third)).mean("layer")
    return summarized(cosines.to_dataset(name="cosine"))


def _claims(dataset: xr.Dataset) -> list[Claim]:
    sizes = magnitude(_middle(dataset).cosine_replicates)
    return [
        _ORTHOGONAL.judge(
            f"{dataset.attrs['model']}, by {vector}",
            {f"{_MOST_COSINE} minus the cosine's size": _MOST_COSINE - sizes.sel(vector=vector)},
        )
        for vector in _VECTORS
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = {"Cosine": mean_cell("cosine", 2)}
    return [
        table_of(
            "Over the middle third of the layers",
            _middle(dataset),
            {"Task vector": "vector"},
            columns,
        )
    ]


def _finding(dataset: xr.Dataset) -> str:
    whole, added = (mean_cell("cosine", 2, vector=vector)(_middle(dataset)) for vector in _VECTORS)
    return (
        f"In the middle layers of {dataset.attrs['model']}, the two tasks' activations have the "
        f"cosine {whole}, and what their demonstrations add has {added}."
    )


STUDY = Study(
    name="task_vectors",
    title="Are a language model's tasks orthogonal? (section 5.2)",
    caption="A task's vector is the mean activation at the prompt's last token, after five "
    "demonstrations of that task alone. The paper does not say how to take it, so it is shown "
    "whole, and less that of the same queries with no demonstrations. Intervals are over draws of "
    "demonstrations and queries. There is one model, and one pair of tasks.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 1),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("language_model", "text_tasks", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
