"""The recipes' optimisers.

Their rates are arrays, so runs that differ only in those share a program.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from iccl_jax._src.networks.architecture import CUSTOM, Params

_WARMUP_STEPS = 50
_ADAM_SHARE = 0.3
_STACKS = "stacks"


class Rates(NamedTuple):
    """The peak of a run's learning rate, and the steps over which it is scheduled."""

    peak: Array | np.floating
    steps: Array | np.integer


def adam(rates: Rates) -> optax.GradientTransformation:
    return optax.adam(rates.peak)


def _schedule(peak: Array | np.floating, steps: Array | np.integer) -> optax.Schedule:
    """A short warm-up, and a linear decay over the second half."""
    return lambda step: (
        peak
        * jnp.minimum(1, (step + 1) / _WARMUP_STEPS)
        * jnp.minimum(1, 2 * (steps - step) / steps)
    )


def _is_block_matrix(path: Sequence[Any], leaf: Any) -> bool:
    is_matrix = (
        path[0].key in ("blocks", CUSTOM)
        and path[-1].key.endswith("kernel")
        and len(leaf.shape) == 2
    )
    # These give one number a head, so there is no direction to balance.
    return is_matrix and path[-2].key not in ("step_size", "write_rate")


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


class _Stacking:
    """Regroups a tree that is shaped like the weights, so that the block matrices of one shape form
    one array.
    """

    def __init__(self, params: Params) -> None:
        leaves = jax.tree.leaves_with_path(params)
        self._structure: Any = jax.tree.structure(params)
        by_shape: dict[tuple[int, ...], list[int]] = {}
        self._others = []
        for index, (path, leaf) in enumerate(leaves):
            if _is_block_matrix(path, leaf):
                by_shape.setdefault(leaf.shape, []).append(index)
            else:
                self._others.append(index)
        self._groups = list(by_shape.values())

    def _stacked(self, tree: Params) -> dict[str, list]:
        leaves = self._structure.flatten_up_to(tree)
        groups = [[leaves[index] for index in group] for group in self._groups]
        stacks = [group[0] if _is_masked(group[0]) else jnp.stack(group) for group in groups]
        return {_STACKS: stacks, "others": [leaves[index] for index in self._others]}

    def _unstacked(self, tree: dict[str, list]) -> Params:
        leaves = dict(zip(self._others, tree["others"], strict=True))
        for group, stack in zip(self._groups, tree[_STACKS], strict=True):
            leaves |= {
                index: stack if _is_masked(stack) else stack[place]
                for place, index in enumerate(group)
            }
        return self._structure.unflatten(leaves[index] for index in sorted(leaves))

    def stack(self, tree: Any) -> Any:
        """Regroups every part of `tree` that is shaped like the weights, such as an optimiser's
        moments.
        """
        return _map_dicts(self._stacked, tree, with_key="read_in")

    def unstack(self, tree: Any) -> Any:
        return _map_dicts(self._unstacked, tree, with_key=_STACKS)


def _map_dicts(function: Any, tree: Any, *, with_key: str) -> Any:
    def is_wanted(node: Any) -> bool:
        return isinstance(node, dict) and with_key in node

    return jax.tree.map(
        lambda node: function(node) if is_wanted(node) else node, tree, is_leaf=is_wanted
    )


def _on_stacks(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Runs `inner` on stacked matrices.

    The state keeps the weights' own layout, which checkpoints hold.
    """

    def init(params: Any) -> optax.OptState:
        stacking = _Stacking(params)
        return stacking.unstack(inner.init(stacking.stack(params)))

    def update(
        gradient: Any, state: optax.OptState, params: Any = None
    ) -> tuple[Any, optax.OptState]:
        stacking = _Stacking(gradient)
        return stacking.unstack(inner.update(*stacking.stack((gradient, state, params))))

    return optax.GradientTransformation(init, update)


def _muon_axes(stacked: dict[str, list]) -> dict[str, list]:
    """Muon takes the stacks, and Adam the rest."""
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    return {_STACKS: [axes] * len(stacked[_STACKS]), "others": [None] * len(stacked["others"])}


def muon(rates: Rates) -> optax.GradientTransformation:
    """Muon on the blocks' matrices and Adam on the rest, both with Nesterov momentum, after
    clipping.
    """
    both = optax.contrib.muon(
        _schedule(rates.peak, rates.steps),
        adam_learning_rate=_schedule(_ADAM_SHARE * rates.peak, rates.steps),
        muon_weight_dimension_numbers=_muon_axes,
    )
    return _on_stacks(optax.chain(optax.clip_by_global_norm(1.0), both))
