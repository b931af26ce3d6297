"""A trained network as a learner, which knows how long a prompt it can be trusted with."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners import edited
from iccl_jax._src.learners.interface import Learner, Model, checked_prompts, probes_by_passes
from iccl_jax._src.networks import inside, network
from iccl_jax._src.networks.architecture import Architecture, Params, Precision
from iccl_jax._src.tasks.spec import Spec

_CPU_MICROBATCH_TOKENS = 600
MOST_POINTS = 16384
_TITLES = {
    "gpt2": "GPT-2",
    "llama": "Llama",
    "mamba2": "Mamba-2",
    "gated_deltanet": "gated DeltaNet",
    "custom": "user's network",
}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel(Model):
    """A learner: `model(xs, ys)` maps `[batch, points, d]` and `[batch, points]` to float32
    predictions.

    Here d is `dims + cue_dims`. A classifier gives one logit for each of its `classes`, along a
    further axis. Labels that are vectors have that axis in `ys` too.

    Attributes:
        trained_points: The longest prompt that it was trained for. A point is one (x, y) pair,
            queries included.
        allow_longer: Whether it takes prompts past that, up to `max_points`.
    """

    params: Params = dataclasses.field(repr=False)
    architecture: Architecture = dataclasses.field(metadata={"static": True})
    trained_points: int = dataclasses.field(metadata={"static": True})
    allow_longer: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.architecture.spec, max_points=self.usable_points)

    @property
    def dims(self) -> int:
        return self.architecture.dims

    @property
    def cue_dims(self) -> int:
        """The coordinates of a one-hot cue, which follow the input's own. 0 for a model without
        cues.
        """
        return self.architecture.cues

    @property
    def classes(self) -> int | None:
        """The number of classes that it tells apart; None for regression."""
        return self.architecture.classes

    @property
    def max_points(self) -> int:
        """The number of points that it has position embeddings for, if it has any."""
        return self.architecture.positions if self.architecture.has_position_table else MOST_POINTS

    @property
    def usable_points(self) -> int:
        """The longest prompt that it accepts."""
        return self.max_points if self.allow_longer else self.trained_points

    @property
    def description(self) -> str:
        shape = self.architecture
        kinds = " and ".join(dict.fromkeys(_TITLES[kind] for kind in shape.kinds))
        layers = "" if shape.is_custom else f"{shape.layers} layers and "
        hybrid = " hybrid" if len(set(shape.kinds)) > 1 else ""
        return (
            f"a {kinds}{hybrid} of {layers}width {shape.width}, trained for {self.trained_points} "
            "points"
        )

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points *classes"]:
        return _predict(self, *self.checked(xs, ys))

    def without_heads(self, heads: Iterable[tuple[int, int]]) -> Self:
        """Returns the model with the output of each `(layer, head)` set to 0. Both count from 0."""
        self._require_our_layers()
        pairs = list(heads)
        if not all(np.shape(pair) == (2,) for pair in pairs):
            raise InputError(
                f"heads must list pairs (layer, head), as in [(0, 1)], but got {pairs!r:.60}."
            )
        shape = self.architecture
        checked = [
            (
                checks.whole_number("layer", layer, 0, shape.layers - 1),
                checks.whole_number("head", head, 0, shape.heads - 1),
            )
            for layer, head in pairs
        ]
        return dataclasses.replace(self, params=inside.without_heads(self.params, checked, shape))

    def with_activations_from(
        self, source: edited.Source, *, layers: Iterable[int], points: Iterable[int]
    ) -> Learner:
        """Returns a learner whose activations after `layers`, at the tokens of `points`, are
        another prompt's.

        `source` is one prompt `(xs, ys)`, or a function that makes such a pair from the learner's
        own.
        """
        self._require_our_layers()
        return edited.patched(self, source, layers, points)

    def with_attention_scaled(self, factors: Numeric) -> Learner:
        """Returns a learner whose attention to each example is multiplied by its factor, and
        normalised again.

        Points past the last factor, and a token's attention to itself, keep the factor 1.
        """
        if self.architecture.is_custom or not self.architecture.has_attention:
            raise InputError("Only a network with layers of gpt2 or llama has attention to scale.")
        return edited.Reweighted(
            self, jnp.log(checks.non_negative("factors", factors, ndim=(1,), dtype=jnp.float32))
        )

    def _require_our_layers(self) -> None:
        if self.architecture.is_custom:
            raise InputError(
                "Your own network has no heads or layers that we know of. Change its own code "
                "instead."
            )

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        return self.answer_probes(xs, ys, positions, probes, None)

    def answer_probes(
        self, xs: Array, ys: Array, positions: Array, probes: Array, bias: Array | None
    ) -> Array:
        xs, ys = self.checked(xs, ys)
        if self.architecture.is_custom:
            return probes_by_passes(self, xs, ys, positions, probes.astype(xs.dtype))

        def predict(part: tuple[Array, Array, Array]) -> Array:
            return network.predict_probes(
                self.params, part[0], part[1], positions, part[2], self.architecture, bias
            )

        tokens = (
            self.architecture.tokens_per_point * xs.shape[1] + probes.shape[1] * probes.shape[2]
        )
        count = devices.microbatches(len(xs), tokens, _CPU_MICROBATCH_TOKENS)
        parts = tuple(
            array.reshape(count, -1, *array.shape[1:])
            for array in (xs, ys, probes.astype(xs.dtype))
        )
        with jax.default_matmul_precision("highest"):
            outputs = jax.lax.map(predict, parts)
        return outputs.reshape(len(xs), *outputs.shape[2:])

    def checked(self, xs: Numeric, ys: Numeric) -> tuple[Array, Array]:
        inputs, labels = checked_prompts(xs, ys, self.spec, jnp.float32)
        points = inputs.shape[1]
        if points > self.max_points:
            raise InputError(
                f"The prompt has {points} points, but the model has positions for only "
                f"{self.max_points}. Shorten the prompt, or train a model with more `points`."
            )
        if points > self.usable_points:
            raise InputError(
                f"The prompt has {points} points, but the model was trained for at most "
                f"{self.trained_points}. Past that its positions are poorly trained, and its "
                "errors measure that rather than the tasks. Shorten the prompt, or set "
                "`allow_longer`."
            )
        return inputs, labels


@jax.jit
def _predict(model: TrainedModel, xs: Array, ys: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return network.predict(model.params, xs, ys, model.architecture, Precision())
