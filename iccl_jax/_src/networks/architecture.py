"""What a network is, apart from its weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tasks.labels import LabelKind, Number, label_kind
from iccl_jax._src.tasks.spec import Spec

Params: TypeAlias = dict[str, Any]
# A user's Flax NNX module class, or any function that builds one: `network(width, rngs=rngs)`.
NetworkFactory: TypeAlias = Callable[..., Any]

TOKENS = ("interleaved", "paired")
READ_OUTS = ("label", "weights")
# Mamba-2 and gated DeltaNet as their authors define them, or ours, whose states decay slowly.
VARIANTS = ("reference", "long_memory")
ATTENTION_KINDS = ("gpt2", "llama")
RECURRENT_KINDS = ("mamba2", "gated_deltanet")
# What a manifest stores in place of a user's network, so that no stored file names code to run.
CUSTOM = "custom"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network's shape.

    `TrainSettings` describes each field. `positions` counts points, not tokens.
    """

    dims: int
    positions: int
    layers: int
    heads: int
    width: int
    network: str | NetworkFactory = "gpt2"
    tokens: str = "interleaved"
    state_size: int | None = None
    cues: int = 0
    classes: int | None = None
    label_size: int | None = None
    read_out: str = "label"
    variant: str = "reference"

    @property
    def label(self) -> LabelKind:
        return label_kind(classes=self.classes, label_size=self.label_size)

    @property
    def spec(self) -> Spec:
        return Spec(dims=self.dims, cue_dims=self.cues, label=self.label)

    @property
    def outputs(self) -> int:
        """The numbers that are read at a point."""
        return self.dims if self.read_out == "weights" else self.label.size

    @property
    def is_custom(self) -> bool:
        return callable(self.network) or self.network == CUSTOM

    @property
    def kinds(self) -> tuple[str, ...]:
        """The name of each layer's kind. A user's network counts as one layer."""
        if self.is_custom:
            return (CUSTOM,)
        names = tuple(str(self.network).split(","))
        return names * self.layers if len(names) == 1 else names

    @property
    def is_gpt2(self) -> bool:
        return set(self.kinds) == {"gpt2"}

    @property
    def is_recurrent(self) -> bool:
        return any(kind in RECURRENT_KINDS for kind in self.kinds)

    @property
    def has_attention(self) -> bool:
        return any(kind in ATTENTION_KINDS for kind in self.kinds)

    @property
    def is_reference(self) -> bool:
        return self.variant == "reference"

    @property
    def has_position_table(self) -> bool:
        return "gpt2" in self.kinds

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def key_size(self) -> int:
        return self.state_size or self.head_size

    @property
    def attention_size(self) -> int:
        """The size of Llama's heads. Beside recurrent layers, `state_size` is theirs alone."""
        return self.key_size if set(self.kinds) <= set(ATTENTION_KINDS) else self.head_size

    @property
    def tokens_per_point(self) -> int:
        return 2 if self.tokens == "interleaved" else 1

    def require_consistent(self) -> None:
        if len(self.kinds) != self.layers and not self.is_custom:
            raise InputError(
                f"network lists {len(self.kinds)} layers, but layers is {self.layers}. Leave it "
                "unset."
            )
        if self.read_out == "weights" and self.label != Number():
            raise InputError(
                "`read_out=weights` does not apply to classes or vectors. Leave it unset."
            )
        if self.width % self.heads and not self.is_custom:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        if self.state_size is not None and (self.is_gpt2 or self.is_custom):
            raise InputError(
                "state_size applies only to llama, mamba2 and gated_deltanet. Leave it unset."
            )
        if "llama" in self.kinds and self.attention_size % 2:
            raise InputError(
                "Rotary positions turn pairs of coordinates, but llama's heads have "
                f"{self.attention_size}. Make state_size, or width / heads, even."
            )


@dataclasses.dataclass(frozen=True)
class Precision:
    """How the blocks compute.

    Weights, the residual stream, the softmax and recurrent states are always float32.
    """

    dtype: str = "float32"
    fused_attention: bool = False
