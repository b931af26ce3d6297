"""Whether what Li et al. (2026) find for GPT-2 holds for Llama, Mamba-2 and gated DeltaNet."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import IN_SEQUENCE
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.influence import influence
from iccl_jax._src.measure.lengths import Lengths
from iccl_jax._src.measure.ranking import more_prompts
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import Claim
from iccl_jax._src.report.tables import (
    Table,
    mean_cell,
    number_cell,
    table_of,
)
from iccl_jax._src.studies.li2026 import context_length, order, similarity
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints, trained
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.training.settings import TrainSettings

_TASKS = 3
# Llama has no gate or convolution, and Mamba-2 no MLP. Wider heads and more layers bring them to
# the others' size.
_NETWORKS: dict[str, dict] = {
    "gpt2_paired": {"network": "gpt2"},
    "llama": {"network": "llama", "state_size": 44},
    "mamba2": {"network": "mamba2", "layers": 5},
    "gated_deltanet": {"network": "gated_deltanet"},
}


@dataclasses.dataclass(frozen=True)
class Design:
    training: TrainSettings
    seeds: int
    examples: tuple[int, ...]
    networks: tuple[str, ...] = tuple(_NETWORKS)


FULL = Design(
    TrainSettings(dims=5, points=44, tokens="paired", steps=2000, batch_size=32),
    5,
    (0, 1, 2, 3, 5, 8, 12),
)
TINY = Design(
    TrainSettings(dims=5, points=44, tokens="paired", layers=1, width=8, steps=1, batch_size=2),
    1,
    (1,),
    ("llama",),
)


def trained_networks(context: Context, design: Design) -> dict[str, list[TrainedModel]]:
    return {
        name: trained(
            context, name, dataclasses.replace(design.training, **_NETWORKS[name]), design.seeds
        )
        for name in design.networks
    }


def _measure(model: TrainedModel, context: Context, design: Design) -> xr.Dataset:
    def on(task_covariance: np.ndarray) -> xr.Dataset:
        tasks = prior_tasks(
            np.zeros((_TASKS, model.dims), np.float32), task_covariance=task_covariance
        )
        layouts = (
            Lengths(_TASKS, [], "zero").layout(count, largest=design.examples[-1])
            for count in design.examples
        )
        found = (
            evaluate({"": model}, tasks, one, **more_prompts(context.settings), transfer=False)
            for one in layouts
        )
        return along(
            "examples",
            design.examples,
            (one.replicates.squeeze("learner", drop=True) for one in found),
        )

    return along(
        "tasks", ["unrelated", "identical"], map(on, (np.eye(_TASKS), np.ones((_TASKS, _TASKS))))
    )[list(IN_SEQUENCE)]


def _run(context: Context, design: Design = FULL) -> xr.Dataset:
    models = trained_networks(context, design)
    seeds = range(design.seeds)

    def of_each(measure: Callable[[TrainedModel], xr.Dataset]) -> xr.Dataset:
        return along(
            "learner", models, (along("seed", seeds, map(measure, own)) for own in models.values())
        )

    dataset = summarized(of_each(lambda model: _measure(model, context, design)))
    counts = {"num_prompts": 4 * context.settings.num_prompts, "seed": context.settings.seed}
    points = _TASKS * (design.examples[-1] + 1)
    shares = of_each(lambda model: influence(model, dims=model.dims, num_examples=points, **counts))  # type: ignore[arg-type]
    dataset = dataset.merge(summarized(shares.influence_replicates.to_dataset(name="influence")))
    dataset["weights"] = (
        "learner",
        [sum(map(np.size, jax.tree.leaves(own[0].params))) for own in models.values()],
    )
    return made_with(dataset, design, fingerprints(models))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    unrelated = dataset.sel(tasks="unrelated")
    (first, last, forgetting, shares) = axes.ravel()
    plots.learners_against(
        first, unrelated.isel(position=0), "generalization", "examples", "The first task"
    )
    plots.learners_against(
        last, unrelated.isel(position=-1), "generalization", "examples", "The last task"
    )
    title = f"Forgetting at M = {dataset.examples.values[-1]}"
    plots.learners_against(forgetting, unrelated.isel(examples=-1), "forgetting", "position", title)
    plots.learners_against(
        shares,
        dataset.assign_coords(point=dataset.point + 1),
        "influence",
        "point",
        "Each example's influence, on one task",
    )
    shares.set(xlabel="example's place in the prompt", ylabel="share of the task's weights")
    for panel in axes.ravel():
        panel.set_ylim(bottom=0)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    found = []
    for name in dataset.learner.values:
        own = dataset.sel(learner=name)
        errors = own.generalization_replicates
        largest = own.sel(tasks="unrelated").isel(examples=-1)
        unrelated = errors.sel(tasks="unrelated")
        final = largest.final_error_replicates
        # The first task has no other before it, so its error is every task's error alone.
        gains = errors.isel(position=0) - errors.isel(position=slice(1, None)).mean("position")
        by_place = largest.forgetting_replicates.assign_coords(position=own.position + 1)
        middle = own.sizes["examples"] // 2
        contrasts = {
            context_length.FIRST_TASK: claims.falls(unrelated.isel(position=0), "examples", "M ="),
            context_length.PEAK: claims.peaks(unrelated.isel(position=-1), "examples", "M ="),
            context_length.PLATEAU: {
                "last minus first": unrelated.isel(examples=-1).diff("position").sum("position")
            },
            similarity.POSITIVE: {
                "alone minus in sequence": gains.sel(tasks="identical").isel(examples=middle)
            },
            similarity.NEGATIVE: {
                "in sequence minus alone": -gains.sel(tasks="unrelated").isel(examples=-1)
            },
            order.EARLIER: claims.falls(by_place, "position", "task"),
            order.GENUINE: {"increase": largest.error_increase_replicates.isel(position=0)},
            order.RECENCY: {"first minus last": final.isel(position=0) - final.isel(position=-1)},
        }
        found += [statement.judge(name, own) for statement, own in contrasts.items()]  # type: ignore[arg-type]
    return found


def _tables(dataset: xr.Dataset) -> list[Table]:
    largest = dataset.sel(tasks="unrelated").isel(examples=-1)
    columns = {
        "Weights": number_cell("weights", ","),
        "First task's generalization": mean_cell("generalization", position=0),
        "Last task's generalization": mean_cell("generalization", position=_TASKS - 1),
        "First task's forgetting": mean_cell("forgetting", position=0),
        "First task's final error": mean_cell("final_error", position=0),
    }
    caption = (
        f"Unrelated tasks at M = {largest.examples.item()}: means with 95% intervals over seeds "
        "and prompts"
    )
    return [table_of(caption, largest, {"Network": "learner"}, columns)]


def _finding(dataset: xr.Dataset) -> str:
    verdicts = [claim.verdict for claim in _claims(dataset)]
    first = dataset.sel(tasks="unrelated").isel(examples=-1, position=0)

    def shown(name: xr.DataArray) -> str:
        error = mean_cell("final_error", 1, learner=name)(first)
        return f"{error} for {style.look(name.item()).label}"

    return (
        f"Of {len(verdicts)} verdicts on Li et al.'s claims, for {dataset.sizes['learner']} "
        f"networks, {verdicts.count('holds')} hold and {verdicts.count('fails')} fail. At the end "
        f"of a prompt the first task's error runs from {shown(first.final_error.idxmin())} to "
        f"{shown(first.final_error.idxmax())}; predicting 0 costs 5."
    )


STUDY = Study(
    name="networks",
    title="Does the paper's picture hold beyond GPT-2?",
    caption="Four networks of three layers and about equal size, each trained on single tasks at "
    "d = 5 for 2,000 steps with paired tokens, in five seeds. They then get three tasks in the "
    "paper's layout, where past queries have the label 0. Positive transfer is tested on "
    "identical tasks at M = 3. Unlike the paper's, the grid begins at M = 0, so that a peak at M "
    "= 1, where d points precede the last query, counts as one. Mamba-2 has no MLP, so it has "
    "five layers.",
    run=_run,
    draw=_draw,
    panels=lambda _: (2, 2),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=TINY),
)
