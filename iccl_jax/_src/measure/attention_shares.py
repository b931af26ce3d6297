"""How each head divides its attention among the tasks' examples."""

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.inside import all_records
from iccl_jax._src.measure.monte_carlo import replicated_means
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.networks.tokens import token_points
from iccl_jax._src.tasks.cues import split_cues
from iccl_jax._src.tasks.prompts import Prompts, sequence_layout
from iccl_jax._src.tasks.tasks import Tasks


def has_attention_record(model: TrainedModel) -> bool:
    """All our networks have one, and a user's may."""
    if not model.architecture.is_custom:
        return True
    label = model.architecture.label
    shapes = jax.eval_shape(
        all_records,
        model,
        jnp.zeros((1, 2, model.spec.input_size or 0)),
        jnp.zeros((1, 2, *label.shape)),
    )
    return {values.ndim for values in shapes.get("attention", {}).values()} == {4}


@jax.jit
def _shares(
    model: TrainedModel, prompts: Prompts
) -> Float[Array, "batch layers heads asked source"]:
    layout = prompts.layout
    points = layout.points
    _, example = token_points(points, model.architecture)
    is_example = (example >= 0) & (example < points - 1)
    of_task = (layout.task[example][:, None] == jnp.arange(layout.num_tasks)[None]) & is_example[
        :, None
    ]
    query = (points - 1) * model.architecture.tokens_per_point

    def when_asked(probe: Array) -> Array:
        by_layer = all_records(model, *model.checked(prompts.xs.at[:, -1].set(probe), prompts.ys))[
            "attention"
        ]
        # A recurrent layer's weights have signs, and no fixed sum.
        sizes = abs(jnp.stack([weights[:, :, query] for weights in by_layer.values()], axis=1))
        return jnp.einsum(
            "blhk,kt->blht", sizes / sizes.sum(axis=-1, keepdims=True), of_task.astype(sizes.dtype)
        )

    shares = jnp.moveaxis(jax.lax.map(when_asked, prompts.probe_sets[:, :, 0].swapaxes(0, 1)), 0, 3)
    return jnp.broadcast_to(shares, (*shares.shape[:3], layout.num_tasks, layout.num_tasks))


def attention_shares(
    model: TrainedModel, tasks: Tasks, examples: int, counts: PromptCounts
) -> xr.Dataset:
    """Returns replicates of the `share` that a final query about the task `asked` gives to the
    examples of `source`.
    """
    layout = sequence_layout(len(tasks), examples)
    means = replicated_means(
        lambda prompts: {"": _shares(model, prompts)}, tasks, layout, **(counts | {"num_probes": 1})
    )[:, 0]
    dims = ("replicate", "layer", "head", "asked", "source")
    coords = {dim: np.arange(size) for dim, size in zip(dims[1:], means.shape[1:], strict=True)}
    return xr.Dataset({"share": (dims, means)}, coords)


def one_layer_shares(tasks: Tasks) -> xr.DataArray:
    """The paper's layer weighs all examples alike, and a cue multiplies that by its overlap with
    the query's.
    """
    _, overlaps = split_cues(tasks)
    weights = np.ones((len(tasks), len(tasks))) if overlaps is None else abs(np.asarray(overlaps))
    return xr.DataArray(weights / weights.sum(axis=1, keepdims=True), dims=("asked", "source"))
