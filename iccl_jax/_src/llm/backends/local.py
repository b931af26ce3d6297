"""A Hugging Face model on this machine.

A prompt gets the token that its tokenizer puts first, and never one that it puts last. Gemma gets
its first token even where its tokenizer adds none. A recurrent model takes a plain pass a query, as
does Phi-3 past its first context length, where LongRoPE changes all positions. Under any dtype, the
output layer computes in float32.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.backends.formats import PromptFormat, TemplatedChat, pretrained
from iccl_jax._src.llm.backends.language_model import LanguageModel
from iccl_jax._src.llm.backends.token_tree import (
    CheckedTree,
    SeparatePasses,
    Token,
    TokenTree,
    plain_score,
    rope_switch,
    shared_length,
)
from iccl_jax._src.llm.replies import Answer, Generated, Request, Stops, is_thinking_mark

# Attention within a pass costs the square of its tokens.
_TOKENS_A_PASS = 1536
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use `device={name}`: {str(error).splitlines()[0]}") from error
    return device


def _fingerprint(name: str) -> str:
    """A hub model's revision, or a digest of a folder's files."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Path(str(transformers.utils.cached_file(name, "config.json"))).parent.name
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _compute_output_in_float32(network: Any) -> None:
    """Logits in 16 bits tie, and move with the batch size."""
    head = network.get_output_embeddings()
    if isinstance(head, torch.nn.Linear) and head.weight.dtype != torch.float32:
        weight = head.weight.float()
        bias = None if head.bias is None else head.bias.float()
        head.forward = lambda hidden: torch.nn.functional.linear(hidden.float(), weight, bias)


def _finite(distributions: torch.Tensor) -> torch.Tensor:
    if distributions.isnan().any():
        raise InputError(
            "The model returned NaN, which would read as wrong answers. Try `dtype=float32`."
        )
    return distributions


def _tree_tokens(
    prompts: Sequence[list[int]], endings: Sequence[list[list[int]]], shared: int
) -> list[Token]:
    """Returns the tokens after the shared prefix: each prompt's own, and then its candidates'."""
    tokens = []
    for query, ids in enumerate(prompts):
        tokens += [
            Token(ids[at], at, query, 0, at == len(ids) - 1) for at in range(shared, len(ids))
        ]
        for continuation, ending in enumerate(endings[query], 1):
            tokens += [
                Token(token, at, query, continuation, True)
                for at, token in enumerate(ending[:-1], len(ids))
            ]
    return tokens


class LocalModel(LanguageModel):
    """Decodes greedily from the raw logits, so a model's own repetition penalty plays no part."""

    scores_any_text = True

    def _prompt_format(self, is_chat: bool) -> PromptFormat:
        return (TemplatedChat if is_chat else PromptFormat).of(self.settings.model)

    @property
    def _dtype(self) -> str:
        """`auto` is left only where it means the model's own."""
        is_cpu = _device(self.runtime.device).type == "cpu"
        return "float32" if self.settings.dtype == "auto" and is_cpu else self.settings.dtype

    def identity(self) -> dict[str, Any]:
        return super().identity() | {
            "dtype": self._dtype,
            "model_fingerprint": _fingerprint(self.settings.model),
        }

    def warnings(self, *, scores_labels: bool) -> Iterator[str]:
        yield from super().warnings(scores_labels=scores_labels)
        if self.context_tokens is None:
            yield (
                "The model's context is unknown, so no prompt is checked against it. Give "
                "`context_tokens`."
            )

    def times_sent(self, request: Request) -> int:
        return 1

    @functools.cached_property
    def network(self) -> Any:
        transformers.utils.logging.disable_progress_bar()
        network = pretrained("AutoModelForCausalLM", self.settings.model, dtype=self._dtype)
        network = network.to(_device(self.runtime.device)).eval()
        _compute_output_in_float32(network)
        return network

    @functools.cached_property
    def _tree(self) -> CheckedTree:
        return CheckedTree(self.network)

    @functools.cached_property
    def _end_tokens(self) -> set[int]:
        ends = self.network.generation_config.eos_token_id
        return {self.format.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    @functools.cached_property
    def _hidden_tokens(self) -> set[int]:
        """Control tokens are no part of a reply, but those round the thinking must stay."""
        hidden = [token for token in self.format.control_tokens if not is_thinking_mark(token)]
        return {*self.format.tokenizer.convert_tokens_to_ids(hidden), *self._end_tokens}

    def _endings(self, request: Request, prompt: list[int]) -> list[list[int]]:
        """Returns each candidate's tokens after the prompt, or its own if the two merge."""
        if not request.candidates:
            return []
        joined = self.format.tokens(
            [request.prompt + candidate for candidate in request.candidates]
        )
        return [
            whole[len(prompt) :]
            if whole[: len(prompt)] == prompt
            else self.format.bare_tokens([candidate])[0]
            for candidate, whole in zip(request.candidates, joined, strict=True)
        ]

    def _generate_all(
        self,
        tree: TokenTree | SeparatePasses,
        distributions: torch.Tensor,
        lengths: Sequence[int],
        stops: Stops,
    ) -> list[Generated]:
        written: dict[int, list[int]] = {query: [] for query in range(len(lengths))}
        finished = {}
        while True:
            for query, token in zip(
                list(written), _finite(distributions).argmax(-1).tolist(), strict=True
            ):
                written[query].append(token)
                text = self.format.tokenizer.decode(
                    [one for one in written[query] if one not in self._hidden_tokens]
                )
                is_complete = token in self._end_tokens or stops.ended(text) is not None
                if is_complete or len(written[query]) == stops.max_new_tokens:
                    finished[query] = Generated(text, not is_complete, stops).under(stops)
                    del written[query]
            if not written:
                return [finished[query] for query in sorted(finished)]
            distributions = tree.grow(
                [
                    Token(ids[-1], lengths[query] + len(ids) - 1, query, -1, True)
                    for query, ids in written.items()
                ]
            )

    def _total(
        self, prompt: list[int], ending: list[int], distributions: Sequence[torch.Tensor]
    ) -> float:
        # A label that takes the text past the switch changes how all its positions are read.
        if len(prompt) <= rope_switch(self.format.config) < len(prompt) + len(ending):
            return plain_score(self.network, prompt, ending)
        return math.fsum(
            float(row[token]) for row, token in zip(distributions, ending, strict=True)
        )

    @torch.inference_mode()
    def _answer_together(
        self, requests: Sequence[Request], prompts: Sequence[list[int]], shared: int
    ) -> list[Answer]:
        endings = [
            self._endings(request, ids) for request, ids in zip(requests, prompts, strict=True)
        ]
        stops = requests[0].stops
        tree, distributions = self._tree.grown(
            prompts[0][:shared],
            _tree_tokens(prompts, endings, shared),
            stops.max_new_tokens if stops else 0,
        )
        rows = iter(_finite(distributions))
        after_prompts = []
        answers = []
        for request, ids, own in zip(requests, prompts, endings, strict=True):
            after_prompts.append(next(rows))
            totals = [
                self._total(ids, ending, [after_prompts[-1], *(next(rows) for _ in ending[1:])])
                for ending in own
            ]
            answers.append(Answer(dict(zip(request.candidates, totals, strict=True))))
        if stops is None:
            return answers
        texts = self._generate_all(tree, torch.stack(after_prompts), list(map(len, prompts)), stops)
        return [
            answer._replace(generated=text) for answer, text in zip(answers, texts, strict=True)
        ]

    def answer(self, batches: Iterable[Sequence[Request]]) -> Iterator[tuple[Request, Answer]]:
        """Computes a batch's shared prefix once, and scores and generates in the same pass."""
        for batch in batches:
            prompts = self.format.tokens([request.prompt for request in batch])
            # Every prompt keeps a token of its own, after which the answer is read.
            shared = shared_length([ids[:-1] for ids in prompts])
            widest = max(map(len, prompts)) - shared + 2 * len(batch[0].candidates)
            size = max(1, min(self.runtime.batch_size, _TOKENS_A_PASS // widest))
            for start in range(0, len(batch), size):
                part = slice(start, start + size)
                yield from zip(
                    batch[part],
                    self._answer_together(batch[part], prompts[part], shared),
                    strict=True,
                )

    @torch.inference_mode()
    def last_activations(self, prompt: str) -> np.ndarray:
        """Returns `[layers, width]` at the prompt's last token.

        The last layer's have passed the final norm.
        """
        tokens = torch.tensor(self.format.tokens([prompt]), device=self.network.device)
        _, *layers = self.network.base_model(tokens, output_hidden_states=True).hidden_states
        return torch.stack(layers)[:, 0, -1].float().cpu().numpy()

    def answer_one(self, request: Request) -> Answer:
        return next(self.answer([[request]]))[1]

    def score(self, prompt: str, candidates: Sequence[str]) -> dict[str, float]:
        return dict(self.answer_one(Request(prompt, tuple(candidates))).scores)

    def generate(self, prompt: str, stops: Stops) -> Generated:
        generated = self.answer_one(Request(prompt, stops=stops)).generated
        assert generated is not None
        return generated
