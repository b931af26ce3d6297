"""The search for the best order of the tasks, and its confirmation on fresh queries."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Verdict
from iccl_jax._src.llm import accuracy
from iccl_jax._src.llm.answering import Answering
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.experiment import Experiment
from iccl_jax._src.llm.outcomes import order_name
from iccl_jax._src.llm.protocol import QueryGroup
from iccl_jax._src.report.page import Section
from iccl_jax._src.report.tables import Table
from iccl_jax._src.storage import files


def _with_slots(experiment: Experiment, group: QueryGroup) -> tuple[str, list[str]]:
    """Returns the prompt with a slot for each field of the query, and those slots.

    No demonstration holds one of them.
    """
    names = [name for name, _ in group.queries[0][1].fields]

    def prompt_for(fields: Mapping[str, str]) -> str:
        query = Example("", "", tuple(fields.items()))
        return experiment.protocol.prompts(group._replace(queries=((0, query),)))[0]

    rest = prompt_for(dict.fromkeys(names, ""))
    endings = itertools.chain([""], (f"_{number}" for number in itertools.count(1)))
    ending = next(end for end in endings if not any(f"{{{name}{end}}}" in rest for name in names))
    slots = {name: f"{{{name}{ending}}}" for name in names}
    return prompt_for(slots), list(slots.values())


def _write_prompts(experiment: Experiment, groups: list[QueryGroup], folder: Path) -> Iterator[str]:
    """Writes each task's prompt of the first draw and the largest M, and yields its slots."""
    for group in groups:
        if (group.draw, group.examples) == (groups[0].draw, experiment.settings.examples[-1]):
            prompt, slots = _with_slots(experiment, group)
            files.write_text(folder / f"best_prompt_{group.task}.txt", prompt)
            yield f"best_prompt_{group.task}.txt, with {' and '.join(slots)} in the query's place"


def confirm_best(
    experiment: Experiment, dataset: xr.Dataset, answering: Answering, folder: Path
) -> dict[str, str]:
    """Pits the best order against the given one, or else the runner-up. Returns attributes."""
    given = experiment.protocol.orders[0]
    scores = {
        o: accuracy.order_interval(dataset, f"ordered {order_name(o)}")().value
        for o in experiment.protocol.orders
    }
    winner, second, *_ = sorted(scores, key=lambda order: -round(scores[order], 6))
    rival = second if winner == given else given
    answering.complete(experiment.protocol.confirmation([winner, rival]))
    written = "; ".join(
        _write_prompts(experiment, experiment.protocol.confirmation([winner]), folder)
    )
    return {
        "best_order": order_name(winner),
        "rival_order": order_name(rival),
        "best_prompts": written,
    }


def _named(dataset: xr.Dataset, order: str) -> str:
    return " → ".join(str(dataset.task.values[int(task)]) for task in order.split(","))


def conclusion(dataset: xr.Dataset) -> str:
    best = dataset.attrs["best_order"]
    rival = dataset.attrs["rival_order"]
    interval_at = accuracy.order_interval(dataset, f"confirmation {best}", f"confirmation {rival}")
    gain = interval_at()
    words = {Verdict.HOLDS: "confirmed", Verdict.INCONCLUSIVE: "not confirmed"}
    prompts = dataset.attrs.get(
        "best_prompts", "best_prompt_<task>.txt, with {text} in the query's place"
    )
    return (
        f"The best order was {_named(dataset, best)}. On fresh queries and demonstrations it "
        f"gains {gain.value:+.3f} [{gain.low:+.2f}, {gain.high:+.2f}] over "
        f"{_named(dataset, rival)}: by the standard of three standard errors, its lead is "
        f"{words.get(statistics.verdict(interval_at), 'reversed')}. Its prompts are {prompts}."
    )


def section(dataset: xr.Dataset) -> Section:
    conditions = [name for name in dataset.condition.values if name.startswith("ordered ")]
    found = sorted(
        ((accuracy.order_interval(dataset, name)(), name.split()[1]) for name in conditions),
        reverse=True,
    )
    rows = [
        [_named(dataset, order), f"{mean:.3f} [{low:.2f}, {high:.2f}]"]
        for (mean, low, high), order in found
    ]
    table = Table("Averaged over the tasks and M", ["Order", "Final accuracy"], rows)
    return Section("orders", "Orders", conclusion(dataset), tables=[table], has_figure=False)
