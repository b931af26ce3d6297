"""A Hugging Face model on this machine."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.backends.backend import Answer, Encoder, Request, pretrained
from iccl_jax._src.llm.backends.token_tree import (
    TREE_ERRORS,
    SeparatePasses,
    Token,
    TokenTree,
    agrees_with_plain_pass,
    shared_length,
    takes_trees,
)
from iccl_jax._src.llm.replies import Stops
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

# Attention within a pass costs the square of its tokens.
_TOKENS_A_PASS = 1536
# Some models change how they treat positions past a length, so a prompt this much longer is checked again.
_CHECK_AGAIN = 1.25


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use --device={name}: {str(error).splitlines()[0]}") from error
    return device


def chosen_dtype(settings: LLMSettings, runtime: LLMRuntime) -> str:
    """`auto` is left only where it means the model's own."""
    return "float32" if settings.dtype == "auto" and _device(runtime.device).type == "cpu" else settings.dtype


def _compute_output_in_float32(model: Any) -> None:
    """Logits in 16 bits tie, and move with the batch size."""
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Linear) and head.weight.dtype != torch.float32:
        weight, bias = head.weight.float(), None if head.bias is None else head.bias.float()
        head.forward = lambda hidden: torch.nn.functional.linear(hidden.float(), weight, bias)


class LocalModel:
    """Decodes greedily from the raw logits, so a model's own sampling and repetition penalty play no part."""

    served_model = None
    caveats = ()

    def __init__(self, settings: LLMSettings, runtime: LLMRuntime, encoder: Encoder) -> None:
        device = _device(runtime.device)
        transformers.utils.logging.disable_progress_bar()
        model = (
            pretrained("AutoModelForCausalLM", settings.model, dtype=chosen_dtype(settings, runtime)).to(device).eval()
        )
        _compute_output_in_float32(model)
        self._model = model
        self._settings, self._encoder, self._batch_size = settings, encoder, runtime.batch_size
        ends = model.generation_config.eos_token_id
        self._ends = {encoder.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._plain, self._tree = SeparatePasses(model), TokenTree(model)
        # A tree's mask would override a window, so trees serve only prompts that fit inside it.
        config = model.config.get_text_config()
        windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        self._longest_tree = min(filter(None, windows), default=math.inf)
        # GPT-Neo's window counts places in the cache, which all limbs share.
        self._largest_tree = getattr(config, "window_size", None) or math.inf
        with torch.inference_mode():
            if not takes_trees(model):
                self._longest_tree = 0
        self._checked_length, self._has_checked_limbs, self._has_warned = 0, False, False

    def _continuations(self, prompt: str, tokens: list[int], candidates: Sequence[str]) -> list[list[int]]:
        """Returns each candidate's tokens as they follow the prompt, or its own if it would merge with the prompt."""
        joined = self._encoder.tokens([prompt + candidate for candidate in candidates]) if candidates else []
        return [
            whole[len(tokens) :]
            if whole[: len(tokens)] == tokens
            else self._encoder.tokenizer(candidate, add_special_tokens=False)["input_ids"]
            for candidate, whole in zip(candidates, joined, strict=True)
        ]

    def _generate(
        self, tree: TokenTree | SeparatePasses, first: torch.Tensor, lengths: Sequence[int], stops: Stops
    ) -> list[tuple[str, bool]]:
        written: dict[int, list[int]] = {limb: [] for limb in range(len(first))}
        finished, distributions = {}, first
        while True:
            for limb, token in zip(list(written), _finite(distributions).argmax(-1).tolist(), strict=True):
                if token not in self._ends:
                    written[limb].append(token)
                text = self._encoder.tokenizer.decode(written[limb], skip_special_tokens=True)
                ended = stops.ended(text)
                is_complete = token in self._ends or ended is not None
                if is_complete or len(written[limb]) == self._settings.max_new_tokens:
                    finished[limb] = (ended or text, not is_complete)
                    del written[limb]
            if not written:
                return [finished[limb] for limb in sorted(finished)]
            distributions = tree.grow(
                [Token(ids[-1], lengths[limb] + len(ids) - 1, limb, -1, True) for limb, ids in written.items()]
            )

    def _checked_tree(self, trunk: Sequence[int], tokens: Sequence[Token]) -> torch.Tensor | None:
        """Returns the tree's distributions, or None if a plain pass shows that this model gets trees wrong."""
        length, has_limbs = max(token.position for token in tokens), tokens[-1].limb > 0
        is_new = length > _CHECK_AGAIN * self._checked_length or has_limbs > self._has_checked_limbs
        try:
            self._tree.restart(trunk)
            found = self._tree.grow(tokens)
        except TREE_ERRORS:
            return None  # If the tree is not the cause, the plain passes raise the same error.
        if is_new:
            self._checked_length = max(self._checked_length, length)
            self._has_checked_limbs |= has_limbs
        return None if is_new and not agrees_with_plain_pass(self._model, trunk, tokens, found) else found

    def _grown(
        self, trunk: Sequence[int], tokens: Sequence[Token], new_tokens: int
    ) -> tuple[TokenTree | SeparatePasses, torch.Tensor]:
        reach = max(token.position for token in tokens) + 1 + new_tokens
        size = len(trunk) + len(tokens) + new_tokens * (tokens[-1].limb + 1)
        cause = "This model's attention cannot share a prefix at this length"
        if reach <= self._longest_tree and size <= self._largest_tree:
            if (found := self._checked_tree(trunk, tokens)) is not None:
                return self._tree, found
            cause, self._longest_tree = "With a shared prefix this model differs from a plain forward pass", 0
        if not self._has_warned:
            note(f"{cause}, so it falls back to plain passes, one for each query. That is slower, but right.")
            self._has_warned = True
        self._plain.restart(trunk)
        return self._plain, self._plain.grow(tokens)

    @torch.inference_mode()
    def _answer_batch(self, request: Request, prompts: dict[str, list[int]], shared: int) -> list[Answer]:
        tokens: list[Token] = []
        endings = [self._continuations(prompt, ids, request.candidates_of(prompt)) for prompt, ids in prompts.items()]
        for limb, ids in enumerate(prompts.values()):
            tokens += [Token(ids[at], at, limb, 0, at == len(ids) - 1) for at in range(shared, len(ids))]
            for twig, ending in enumerate(endings[limb], 1):
                tokens += [Token(token, at, limb, twig, True) for at, token in enumerate(ending[:-1], len(ids))]
        new_tokens = request.generate * self._settings.max_new_tokens
        tree, distributions = self._grown(next(iter(prompts.values()))[:shared], tokens, new_tokens)
        rows, first, scores = iter(_finite(distributions)), [], []
        for prompt, own in zip(prompts, endings, strict=True):
            first.append(next(rows))
            totals = [float(first[-1][ids[0]]) + sum(float(next(rows)[token]) for token in ids[1:]) for ids in own]
            scores.append(dict(zip(request.candidates_of(prompt), totals, strict=True)) or None)
        if not request.generate:
            return [Answer(score) for score in scores]
        outputs = self._generate(tree, torch.stack(first), list(map(len, prompts.values())), request.stops)
        return [Answer(score, *output) for score, output in zip(scores, outputs, strict=True)]

    def answer(self, request: Request) -> Iterator[tuple[str, Answer]]:
        waiting = list(zip(request.prompts, self._encoder.tokens(request.prompts), strict=True))
        # Every prompt keeps a token of its own, after which the answer is read.
        shared = shared_length([ids[:-1] for _, ids in waiting])
        widest = max(len(ids) for _, ids in waiting) - shared + 2 * len(request.candidates)
        size = max(1, min(self._batch_size, _TOKENS_A_PASS // widest))
        for start in range(0, len(waiting), size):
            batch = dict(waiting[start : start + size])
            yield from zip(batch, self._answer_batch(request, batch, shared), strict=True)


def _finite(distributions: torch.Tensor) -> torch.Tensor:
    if distributions.isnan().any():
        raise InputError("The model returned NaN, which would read as wrong answers. Try --dtype=float32.")
    return distributions
