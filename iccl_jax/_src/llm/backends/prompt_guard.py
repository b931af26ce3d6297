"""Whether a server gave its model the prompt that we sent. Only its count of tokens can tell.

A cut prompt looks exactly like forgetting, and one in a chat template is another experiment. So one
word must count at most 8 tokens. The longest prompt's count must grow when words are added, and
equal the sum of its parts' counts. Given a tokenizer, every count is also compared with ours.
"""

import json
import threading
from collections.abc import Callable

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.backends.formats import PromptFormat

_WORD = "Hello"
_MORE_WORDS = " a b c d"
_MOST_TOKENS_OF_A_WORD = 8
# A text's tokens differ by a few where it is cut in two, or where a server adds a start token.
_SLACK = 4
RAISE_CONTEXT = (
    "Raise its context (Ollama: OLLAMA_CONTEXT_LENGTH, or num_ctx in a Modelfile; llama.cpp: "
    "--ctx-size; vLLM: --max-model-len), or shorten the prompt by fewer examples"
)


def _halves(text: str) -> tuple[str, str]:
    middle = next(at for at in (text.find(" ", len(text) // 2), len(text) // 2) if at >= 0)
    return text[:middle], text[middle:]


class PromptGuard:
    """`count` sends a prompt, and returns the server's count of its tokens, or None if refused."""

    def __init__(
        self,
        count: Callable[[str], int | None],
        prompt_format: PromptFormat,
        *,
        accepts_wrapping: bool,
    ) -> None:
        self._count = count
        self._format = prompt_format
        self._accepts_wrapping = accepts_wrapping
        self._lock = threading.Lock()
        self._longest_whole = 0
        self._tokens_of_word: int | None = None
        self.caveats: list[str] = []

    def _as_prompt(self, text: str, earlier: list[dict[str, str]] | None = None) -> str:
        return (
            json.dumps([*(earlier or ()), {"role": "user", "content": text}])
            if self._format.is_chat
            else text
        )

    def _check_wrapping(self) -> int:
        if self._tokens_of_word is None:
            if (count := self._count(self._as_prompt(_WORD))) is None:
                count = 1
                self.caveats.append(
                    "The server refused a one-word prompt, so a cut or wrapped one may go "
                    "unnoticed."
                )
            if count > _MOST_TOKENS_OF_A_WORD and not self._format.is_chat:
                found = (
                    f"The server wraps a raw prompt in a chat template: it counts {count} tokens "
                    "for one word."
                )
                if not self._accepts_wrapping:
                    raise InputError(
                        f"{found} The model would not see the prompt that is reported. Give "
                        "`chat_template` to send a chat, or `accept_chat_wrapping` to measure it "
                        "as it is."
                    )
                self.caveats.append(found)
            self._tokens_of_word = count
        return self._tokens_of_word

    def _is_cut(self, prompt: str, reported: int, tokens_of_word: int) -> bool:
        """A whole prompt's count grows when words are added, and is the sum of its parts'."""
        *earlier, last = json.loads(prompt) if self._format.is_chat else [{"content": prompt}]
        longer = self._count(self._as_prompt(last["content"] + _MORE_WORDS, earlier))
        if longer is not None and longer <= reported:
            return True
        # A chat may lose whole turns and still grow. Its parts share a turn, so each is a chat too.
        if turns := [index for index, message in enumerate(earlier) if message["role"] == "user"][
            1:
        ]:
            middle = turns[len(turns) // 2]
            parts = json.dumps(earlier[: middle + 1]), json.dumps([*earlier[middle:], last])
            overlap = self._count(json.dumps([earlier[middle]]))
        else:
            first, second = _halves(last["content"])
            parts = self._as_prompt(first, earlier), self._as_prompt(second)
            overlap = tokens_of_word
        return (
            overlap is not None
            and reported < sum(self._count(part) or 0 for part in parts) - overlap - _SLACK
        )

    def check(self, prompt: str, reported: int | None) -> None:
        """Raises unless the server's count of this prompt's tokens shows it whole and bare."""
        with self._lock:
            if reported is None:
                if not self.caveats:
                    self.caveats.append(
                        "The server reports no usage, so a prompt that it cut or wrapped cannot "
                        "be noticed."
                    )
                return
            tokens_of_word = self._check_wrapping()
            if self._format.tokenizer is not None:
                sent, word = self._format.prompt_lengths([prompt, self._as_prompt(_WORD)])
                if reported < (expected := sent + tokens_of_word - word) - _SLACK - sent // 200:
                    raise InputError(
                        f"The server cut a prompt: it read {reported:,} tokens of {expected:,}. "
                        f"{RAISE_CONTEXT}. If its context is larger than that, `tokenizer` is not "
                        "the served model's."
                    )
            if reported > self._longest_whole:
                if self._is_cut(prompt, reported, tokens_of_word):
                    raise InputError(
                        "The server cut a prompt: its count of the tokens stops growing at "
                        f"{reported:,}. That would look exactly like forgetting. {RAISE_CONTEXT}."
                    )
                self._longest_whole = reported
