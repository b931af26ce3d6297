"""Many prompts in one row of a transformer's cache.

The queries branch off their shared prefix, and each continuation off its query. A token attends to
its own path only, at the position that it would have alone. So nothing is padded, and the prefix is
never copied.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

from iccl_jax._src.base.progress import note

_PREFIX = -1
_PREFIX_CHUNK = 1024
_COMPARED_TOKENS = 10
# A model may treat positions otherwise past some length, so this much longer is checked anew.
_CHECK_AGAIN = 1.25
# How a model that cannot take a tree's mask or cache may fail.
_TREE_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, IndexError, AssertionError)


class Token(NamedTuple):
    """`continuation` 0 is the query itself. If `is_read`, the next distribution is returned."""

    id: int
    position: int
    query: int
    continuation: int
    is_read: bool


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """Returns the number of tokens with which all sequences begin."""
    differing = (
        index for index, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1
    )
    return next(differing, min(map(len, sequences)))


class TokenTree:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache = transformers.DynamicCache()
        # transformers renames this argument in the course of its version 5.
        self._cache_argument = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self._prefix: list[int] = []
        self._paths = torch.zeros((0, 2), dtype=torch.long)

    def restart(self, prefix: Sequence[int]) -> None:
        """Drops all queries, and computes only the part of `prefix` that is new."""
        kept = shared_length([self._prefix, prefix])
        self._cache.crop(kept - len(self._paths))
        self._prefix = list(prefix)
        self._paths = self._paths[:kept]
        tokens = [
            Token(prefix[position], position, _PREFIX, 0, False)
            for position in range(kept, len(prefix))
        ]
        for start in range(0, len(tokens), _PREFIX_CHUNK):
            self.grow(tokens[start : start + _PREFIX_CHUNK])

    def grow(self, tokens: Sequence[Token]) -> torch.Tensor:
        """Adds tokens after their ancestors. Returns `[read, vocabulary]` log-probabilities."""
        ids, positions, queries, continuations, is_read = torch.tensor(tokens).T
        self._paths = torch.cat([self._paths, torch.stack([queries, continuations], dim=1)])
        key_queries, key_continuations = self._paths.T
        same_continuation = (key_continuations == 0) | (key_continuations == continuations[:, None])
        same_query = key_queries == queries[:, None]
        on_path = (key_queries == _PREFIX) | (same_query & same_continuation)
        visible = on_path.tril(len(self._paths) - len(tokens))
        dtype = self._model.dtype
        device = self._model.device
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
    """The same by one plain pass a path, for models whose attention takes no arbitrary mask."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self.restart([])

    def restart(self, prefix: Sequence[int]) -> None:
        self._tokens = [
            Token(token, position, _PREFIX, 0, False) for position, token in enumerate(prefix)
        ]

    def grow(self, tokens: Sequence[Token]) -> torch.Tensor:
        self._tokens += tokens
        read = [token for token in tokens if token.is_read]
        rows: dict[Token, torch.Tensor] = {}
        for query, continuation in {(token.query, token.continuation) for token in read}:
            path = [
                t.id
                for t in self._tokens
                if t.query == _PREFIX or (t.query == query and t.continuation in (0, continuation))
            ]
            own = [
                token
                for token in read
                if (token.query, token.continuation) == (query, continuation)
            ]
            # The logits of a long prompt would take more memory than the model.
            options = (
                {"logits_to_keep": len(path) - own[0].position} if self._can_skip_logits else {}
            )
            logits = self._model(
                input_ids=torch.tensor([path], device=self._model.device), **options
            ).logits[0]
            rows |= {
                token: logits[token.position - len(path)].float().log_softmax(-1).cpu()
                for token in own
            }
        return torch.stack([rows[token] for token in read])


def plain_score(model: Any, prompt: Sequence[int], continuation: Sequence[int]) -> float:
    """Returns a continuation's log-probability, from one pass over the whole text."""
    passes = SeparatePasses(model)
    passes.restart(prompt[:-1])
    tail = enumerate([prompt[-1], *continuation], len(prompt) - 1)
    rows = passes.grow([Token(token, position, 0, 0, True) for position, token in tail])
    return sum(float(rows[index, token]) for index, token in enumerate(continuation))


def _takes_trees(model: Any) -> bool:
    """Whether the model takes positions and honours the mask, as recurrent layers do not.

    A query must not change when another's tokens do, to the last digits in any precision.
    """

    def last_query(other: int) -> torch.Tensor:
        tree = TokenTree(model)
        tree.restart([5, 6, 7])
        return tree.grow(
            [
                Token(first + n, 3 + n, query, 0, query == 1)
                for query, first in enumerate((other, 11))
                for n in range(4)
            ]
        )

    try:
        has_positions = "position_ids" in inspect.signature(model.forward).parameters
        return has_positions and torch.allclose(last_query(21), last_query(31), rtol=0, atol=1e-5)
    except _TREE_ERRORS:
        return False


def _agrees_with_plain_pass(
    model: Any, prefix: Sequence[int], tokens: Sequence[Token], found: torch.Tensor
) -> bool:
    """Compares the last path, which follows the most foreign tokens, on its likeliest tokens."""
    last = tokens[-1]
    path = [
        token
        for token in tokens
        if token.query == last.query and token.continuation in (0, last.continuation)
    ]
    plain = SeparatePasses(model)
    plain.restart(prefix)
    expected, likeliest = plain.grow([token._replace(continuation=0) for token in path]).topk(
        _COMPARED_TOKENS
    )
    rows = [
        row for row, token in enumerate(token for token in tokens if token.is_read) if token in path
    ]
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.5
    return bool((found[rows].gather(1, likeliest) - expected).abs().max() <= tolerance)


def rope_switch(config: Any) -> float:
    """Returns the length past which a model rotates all positions otherwise, as Phi-3 does."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf


class CheckedTree:
    """Takes a tree where that equals plain passes, and else plain passes."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tree = TokenTree(model)
        self._plain = SeparatePasses(model)
        config = model.config.get_text_config()
        # A tree's mask would override a window, and a cached prefix keeps the rotation that it got.
        limits = [
            getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")
        ]
        self._longest = (
            min(filter(None, [*limits, rope_switch(config)])) if _takes_trees(model) else 0
        )
        # GPT-Neo's window counts places in the cache, which all queries share.
        self._largest = getattr(config, "window_size", None) or math.inf
        self._checked_length = 0
        self._has_checked_branches = False
        self._has_warned = False

    def _checked(self, prefix: Sequence[int], tokens: Sequence[Token]) -> torch.Tensor | None:
        """Returns the tree's distributions, or None if a plain pass shows that they are wrong."""
        try:
            self._tree.restart(prefix)
            found = self._tree.grow(tokens)
        except _TREE_ERRORS:
            return None  # If the tree is not the cause, the plain passes raise the same error.
        length = max(token.position for token in tokens)
        has_branches = tokens[-1].query > 0
        if (
            length <= _CHECK_AGAIN * self._checked_length
            and has_branches <= self._has_checked_branches
        ):
            return found
        self._checked_length = max(self._checked_length, length)
        self._has_checked_branches |= has_branches
        return found if _agrees_with_plain_pass(self._model, prefix, tokens, found) else None

    def grown(
        self, prefix: Sequence[int], tokens: Sequence[Token], new_tokens: int
    ) -> tuple[TokenTree | SeparatePasses, torch.Tensor]:
        """Returns a tree with room for `new_tokens` more on each query, and its distributions."""
        reach = max(token.position for token in tokens) + 1 + new_tokens
        size = len(prefix) + len(tokens) + new_tokens * (tokens[-1].query + 1)
        cause = "This model's attention cannot share a prefix at this length"
        if reach <= self._longest and size <= self._largest:
            if (found := self._checked(prefix, tokens)) is not None:
                return self._tree, found
            cause = "With a shared prefix this model differs from a plain forward pass"
            self._longest = 0
        if not self._has_warned:
            note(
                f"{cause}, so it falls back to plain passes, one for each query. That is slower, "
                "but right."
            )
            self._has_warned = True
        self._plain.restart(prefix)
        return self._plain, self._plain.grow(tokens)
