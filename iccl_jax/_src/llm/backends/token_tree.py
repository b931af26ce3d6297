"""Many prompts in one row of a transformer's cache.

The shared prefix is the trunk, each query a limb on it, and each continuation a twig on its limb. A token attends to
its own path only, at the position that it would have alone. So nothing is padded, and the prefix is never copied.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

_TRUNK = -1
_TRUNK_CHUNK = 1024
_COMPARED_TOKENS = 10
# How a model that cannot take a tree's mask or cache may fail.
TREE_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, IndexError, AssertionError)


class Token(NamedTuple):
    """`twig` 0 is the limb itself. The distribution of the next token is returned if `is_read`."""

    id: int
    position: int
    limb: int
    twig: int
    is_read: bool


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """Returns the number of tokens with which all sequences begin."""
    differing = (index for index, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(differing, min(map(len, sequences)))


class TokenTree:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache = transformers.DynamicCache()
        # transformers renames this argument in the course of its version 5.
        self._cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._trunk: list[int] = []
        self._paths = torch.zeros((0, 2), dtype=torch.long)

    def restart(self, trunk: Sequence[int]) -> None:
        """Drops all limbs, and computes only the part of `trunk` that differs from the last one."""
        kept = shared_length([self._trunk, trunk])
        self._cache.crop(kept - len(self._paths))
        self._trunk, self._paths = list(trunk), self._paths[:kept]
        tokens = [Token(trunk[position], position, _TRUNK, 0, False) for position in range(kept, len(trunk))]
        for start in range(0, len(tokens), _TRUNK_CHUNK):
            self.grow(tokens[start : start + _TRUNK_CHUNK])

    def grow(self, tokens: Sequence[Token]) -> torch.Tensor:
        """Adds tokens, each after its ancestors, and returns `[read tokens, vocabulary]` log-probabilities."""
        ids, positions, limbs, twigs, is_read = torch.tensor(tokens).T
        self._paths = torch.cat([self._paths, torch.stack([limbs, twigs], dim=1)])
        key_limbs, key_twigs = self._paths.T
        on_path = (key_limbs == _TRUNK) | (key_limbs == limbs[:, None]) & (
            (key_twigs == 0) | (key_twigs == twigs[:, None])
        )
        visible = on_path.tril(len(self._paths) - len(tokens))
        dtype, device = self._model.dtype, self._model.device
        mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
        logits = self._model(
            input_ids=ids[None].to(device),
            position_ids=positions[None].to(device),
            attention_mask=mask[None, None].to(device),
            use_cache=True,
            logits_to_keep=is_read.nonzero()[:, 0].to(device),
            **{self._cache_argument: self._cache},
        ).logits
        return logits[0].float().log_softmax(-1).cpu()


class SeparatePasses:
    """The same interface by one plain pass a path, for models whose attention takes no arbitrary mask."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.restart([])

    def restart(self, trunk: Sequence[int]) -> None:
        self._tokens = [Token(token, position, _TRUNK, 0, False) for position, token in enumerate(trunk)]

    def grow(self, tokens: Sequence[Token]) -> torch.Tensor:
        self._tokens += tokens
        read = [token for token in tokens if token.is_read]
        rows: dict[Token, torch.Tensor] = {}
        for limb, twig in {(token.limb, token.twig) for token in read}:
            path = [t.id for t in self._tokens if t.limb == _TRUNK or (t.limb == limb and t.twig in (0, twig))]
            own = [token for token in read if (token.limb, token.twig) == (limb, twig)]
            # The logits of a long prompt would take more memory than the model.
            options = {"logits_to_keep": len(path) - own[0].position} if self._can_skip_logits else {}
            logits = self._model(input_ids=torch.tensor([path], device=self._model.device), **options).logits[0]
            rows |= {token: logits[token.position - len(path)].float().log_softmax(-1).cpu() for token in own}
        return torch.stack([rows[token] for token in read])


def takes_trees(model: Any) -> bool:
    """Whether the model takes positions and honours the mask, as recurrent layers do not.

    A limb must not change when another's tokens do. That holds to the last digits in any precision.
    """

    def last_limb(other: int) -> torch.Tensor:
        tree = TokenTree(model)
        tree.restart([5, 6, 7])
        return tree.grow(
            [Token(first + n, 3 + n, limb, 0, limb == 1) for limb, first in enumerate((other, 11)) for n in range(4)]
        )

    try:
        has_positions = "position_ids" in inspect.signature(model.forward).parameters
        return has_positions and torch.allclose(last_limb(21), last_limb(31), rtol=0, atol=1e-5)
    except TREE_ERRORS:
        return False


def agrees_with_plain_pass(model: Any, trunk: Sequence[int], tokens: Sequence[Token], found: torch.Tensor) -> bool:
    """Compares a tree's last path, which has the most foreign tokens before it, on its likeliest next tokens."""
    last = tokens[-1]
    path = [token for token in tokens if token.limb == last.limb and token.twig in (0, last.twig)]
    plain = SeparatePasses(model)
    plain.restart(trunk)
    expected, likeliest = plain.grow([token._replace(twig=0) for token in path]).topk(_COMPARED_TOKENS)
    rows = [row for row, token in enumerate(token for token in tokens if token.is_read) if token in path]
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.5
    return bool((found[rows].gather(1, likeliest) - expected).abs().max() <= tolerance)
