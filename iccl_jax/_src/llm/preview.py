"""What a run would ask, without asking it."""

import dataclasses

from iccl_jax._src.llm.experiment import digest, prepare
from iccl_jax._src.llm.outcomes import order_name
from iccl_jax._src.llm.settings import LLMSettings, compared_models

_ORDERS_SHOWN = 6


def _preview(settings: LLMSettings) -> str:
    experiment = prepare(settings)
    protocol = experiment.protocol
    unit = experiment.model.format.unit
    # For each different prompt, how often it is sent, and its length.
    sizes: dict[bytes, tuple[int, int]] = {}
    shown: dict[str, str] = {}
    for group, requests in experiment.measured(
        [*protocol.groups(), *protocol.confirmation(protocol.orders[:2])]
    ):
        for request in requests:
            sizes[digest(request.prompt)] = (
                experiment.model.times_sent(request),
                experiment.length(request.prompt),
            )
        if group.condition != "confirmation" and group.order in (
            (),
            *protocol.orders[:_ORDERS_SHOWN],
        ):
            name = (
                f"{experiment.tasks[group.task].name}, {group.condition} {order_name(group.order)}"
            ).strip()
            shown.setdefault(f"{name}, M = {group.examples}", requests[0].prompt)
    totals = [
        f"{len(sizes):,} different prompts make {sum(times for times, _ in sizes.values()):,} "
        f"requests, of {sum(times * length for times, length in sizes.values()):,} {unit} in all "
        "before any prefix is shared.",
        f"The longest has {max(length for _, length in sizes.values()):,} {unit}.",
        *experiment.model.remarks_on_cost(),
    ]
    prompts = [
        f"===== {title}: {experiment.length(text):,} {unit} =====\n{text}"
        for title, text in shown.items()
    ]
    return "\n\n".join([" ".join(totals), *prompts])


def preview_llm(settings: LLMSettings) -> str:
    """Returns a run's totals, and each task's first prompts. No model is loaded.

    Args:
        settings: As for the run itself.

    Examples:
        >>> import iccl_jax as iccl
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> settings = iccl.LLMSettings(model=model, tasks="iccl:demo", examples=(1,), queries=4)
        >>> "Label:" in iccl.preview_llm(settings)
        True
    """
    models = compared_models(settings)
    if len(models) == 1:
        return _preview(settings)
    return "\n\n".join(
        f"{name}: {_preview(dataclasses.replace(settings, model=name))}" for name in models
    )
