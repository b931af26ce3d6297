"""`iccl llm --dry_run`."""

import dataclasses

from iccl_jax._src.llm.experiment import digest, prepare
from iccl_jax._src.llm.outcomes import order_name
from iccl_jax._src.llm.settings import LLMSettings

_ORDERS_SHOWN = 6


def _preview(settings: LLMSettings) -> str:
    experiment = prepare(settings)
    sizes: dict[bytes, tuple[int, int]] = {}
    shown: dict[str, tuple[int, str]] = {}
    groups = [*experiment.groups(), *experiment.confirmation(experiment.orders[:2])]
    for group, prompts, lengths in experiment.measured(groups):
        request = experiment.request(group.task)
        each = len(request.candidates) + request.generate if settings.server else 1
        sizes |= {digest(prompt): (each, length) for prompt, length in zip(prompts, lengths, strict=True)}
        if group.condition != "confirmation" and group.order in ((), *experiment.orders[:_ORDERS_SHOWN]):
            title = f"{experiment.task_file.tasks[group.task].name}, {group.condition} {order_name(group.order)}"
            shown.setdefault(f"{title.strip()}, M = {group.examples}", (lengths[0], prompts[0]))
    unit = experiment.encoder.unit
    totals = (
        f"{len(sizes):,} different prompts make {sum(each for each, _ in sizes.values()):,} requests, of "
        f"{sum(each * length for each, length in sizes.values()):,} {unit} in all before any prefix is shared. The "
        f"longest has {max(length for _, length in sizes.values()):,} {unit}."
        + (" Give --tokenizer to count tokens." if unit != "tokens" else "")
        + (" A few more requests check that the server keeps prompts whole." if settings.server else "")
    )
    prompts = [f"===== {title}: {size:,} {unit} =====\n{text}" for title, (size, text) in shown.items()]
    return "\n\n".join([totals, *prompts])


def preview_llm(settings: LLMSettings) -> str:
    """Returns a run's totals, and then the first prompt of each task, condition and M. No model is loaded."""
    if len(settings.models) == 1:
        return _preview(settings)
    return "\n\n".join(f"{name}: {_preview(dataclasses.replace(settings, model=name))}" for name in settings.models)
