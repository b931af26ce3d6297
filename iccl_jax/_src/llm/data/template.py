"""From blocks of demonstrations and a query to a prompt."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example

_FIELD = re.compile(r"\{(\w[^{}\n\":]*)\}")
# What common chat models' control tokens look like, for when no tokenizer is at hand.
_CONTROL_TOKENS = (
    r"<[|\uff5c][^<>\s]{1,40}>|</?s>|<(?:bos|eos|start_of_turn|end_of_turn)>|\[/?INST\]"
)


class Message(NamedTuple):
    role: str
    content: str


class Opening(NamedTuple):
    """Whole messages, and the beginning of the user's next one."""

    messages: tuple[Message, ...]
    pending: str


def filled(pattern: str, values: Mapping[str, object]) -> str:
    # One pass, so that braces in a user's text are never read as fields.
    return _FIELD.sub(lambda field: str(values.get(field[1], field[0])), pattern)


def _inputs(pattern: str) -> list[str]:
    return [
        name for name in dict.fromkeys(_FIELD.findall(pattern)) if name not in ("label", "labels")
    ]


def _turns(example: str) -> tuple[str, str]:
    """Where something follows the label, as in JSON, the assistant writes all past the inputs."""
    question, _, rest = example.partition("{label}")
    if not rest.strip():
        return question.rstrip(" "), "{label}"
    last_input = max(field.end() for field in _FIELD.finditer(question) if field[1] != "labels")
    line_end = question.find("\n", last_input)
    if line_end < 0:
        return question.rstrip(" "), "{label}" + rest
    return question[:line_end], example[line_end:].strip()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Form:
    """How a task's rows are written: as `example`, or in a chat as `user` and `assistant`."""

    example: str
    user: str
    assistant: str
    has_own_turns: bool = False
    verbatim: bool = False
    # What `{labels}` stands for.
    labels: str = ""

    @classmethod
    def checked(
        cls, where: str, example: str, turns: tuple[str, str] | None = None, verbatim: bool = False
    ) -> Self:
        question, _, rest = example.partition("{label}")
        if (
            example.count("{label}") != 1
            or not _inputs(question)
            or {*_inputs(rest)} & {"text", *_inputs(question)}
        ):
            raise InputError(
                f"{where}: example must hold {{text}} or other columns, then {{label}}, but is "
                f"{example!r}."
            )
        user, assistant = turns or _turns(example)
        if "{label}" in user or assistant.count("{label}") != 1 or not _inputs(user):
            raise InputError(
                f"{where}: user must hold the columns, and only assistant may hold {{label}}."
            )
        return cls(
            example=example,
            user=user,
            assistant=assistant,
            has_own_turns=bool(turns),
            verbatim=verbatim,
        )

    @property
    def inputs(self) -> list[str]:
        return _inputs(self.example + self.user)

    @property
    def question(self) -> str:
        # A space before the label belongs to the label's first token.
        return self.example.partition("{label}")[0].rstrip(" ")

    def answer(self, *, is_chat: bool) -> str:
        """Returns the pattern of what a model should write after a query."""
        return self.assistant if is_chat else self.example[len(self.question) :]

    def write(self, pattern: str, row: Example) -> str:
        # Several lines, such as a list of options, start below their caption.
        for name in () if self.verbatim else (name for name, value in row.fields if "\n" in value):
            pattern = pattern.replace(f": {{{name}}}", f":\n{{{name}}}")
        return filled(pattern, dict(row.fields) | {"label": row.label, "labels": self.labels})


class TaskBlock(NamedTuple):
    """One task's demonstrations. `number` is for its heading; None leaves the heading out."""

    number: int | None
    name: str
    instruction: str
    form: Form
    examples: Sequence[Example]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Template:
    """A task file's `[prompt]`. The defaults are those of Li et al. (2026, Appendix G.5)."""

    system: str = ""
    preamble: str = (
        "You are an expert text classifier. Read the examples and classify the final text "
        "accordingly."
    )
    heading: str = "--- Task {number}: {name} ---"
    example: str = "Text: {text}\nLabel: {label}"
    separator: str = "\n\n"
    chat_turns: bool = False
    between_tasks: str = ""

    def __post_init__(self) -> None:
        if unknown := set(filter(str.isidentifier, _FIELD.findall(self.heading))) - {
            "number",
            "name",
            "labels",
        }:
            raise InputError(
                f"[prompt] heading may hold {{number}}, {{name}} and {{labels}}, but not "
                f"{{{unknown.pop()}}}."
            )

    def as_text(self, row: Example, form: Form, control_tokens: tuple[str, ...]) -> Example:
        """Breaks up what would read as a control token or, unless verbatim, as a marker."""
        markers = _markers("" if form.verbatim else form.example + self.separator, control_tokens)
        fields = tuple((name, markers.sub(_broken_up, value)) for name, value in row.fields)
        return row._replace(
            fields=fields, label=_markers("", control_tokens).sub(_broken_up, row.label)
        )

    def beginnings(self, forms: Sequence[Form]) -> tuple[str, ...]:
        """Returns the marks that show that a model has gone on to write another example."""
        starts = (
            _FIELD.split(pattern)[0].strip()
            for pattern in (self.heading, *(form.example for form in forms))
        )
        return tuple(
            dict.fromkeys(
                f"\n{start}" for start in starts if re.search(r"[^\w\s]", start) and start[1:]
            )
        )

    def _opening(self, block: TaskBlock) -> str:
        if block.number is None:
            return ""
        values = {"number": block.number, "name": block.name, "labels": block.form.labels}
        return "".join(
            f"{line}\n" for line in (filled(self.heading, values), block.instruction) if line
        )

    def _appended(
        self, messages: Sequence[Message], pending: str, block: TaskBlock, index: int, is_chat: bool
    ) -> Opening:
        form = block.form
        opening = self._opening(block)
        messages = list(messages)
        pending += (self.between_tasks if index and opening and pending else "") + opening
        for row in block.examples:
            if self.chat_turns or (is_chat and form.has_own_turns):
                messages.append(Message("user", pending + form.write(form.user, row)))
                messages.append(Message("assistant", form.write(form.assistant, row)))
                pending = ""
            else:
                pending += form.write(form.example, row) + self.separator
        return Opening(tuple(messages), pending)

    def shared_part(self, blocks: Sequence[TaskBlock], *, is_chat: bool) -> Opening:
        """Returns all that comes before the asked task's heading. Empty blocks are left out."""
        system = (Message("system", self.system),) if self.system else ()
        found = Opening(system, self.preamble + self.separator if self.preamble else "")
        for index, block in enumerate(block for block in blocks if block.examples):
            found = self._appended(*found, block, index, is_chat)
        return found

    def before_query(
        self, blocks: Sequence[TaskBlock], asked: TaskBlock, *, is_chat: bool
    ) -> Opening:
        shown = sum(bool(block.examples) for block in blocks)
        return self._appended(*self.shared_part(blocks, is_chat=is_chat), asked, shown, is_chat)

    def messages(
        self, blocks: Sequence[TaskBlock], asked: TaskBlock, query: Example, *, is_chat: bool
    ) -> tuple[Message, ...]:
        """Returns the blocks, then `asked` with the query as its last example."""
        messages, pending = self.before_query(blocks, asked, is_chat=is_chat)
        form = asked.form
        return (
            *messages,
            Message("user", pending + form.write(form.user if is_chat else form.question, query)),
        )


@functools.lru_cache(maxsize=256)
def _markers(pattern: str, control_tokens: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the signs that structure a prompt. On one line, plain words forge nothing."""
    literals = [line.strip() for piece in _FIELD.split(pattern)[::2] for line in piece.splitlines()]
    is_one_line = "\n" not in pattern
    signs = {
        word for word in literals if re.search(r"[^\w\s]", word) and (len(word) > 1 or is_one_line)
    }
    # An option's letter is no marker: "vitamin A." is plain text.
    signs = {sign for sign in signs if not re.fullmatch(r"\(?\w[.)]", sign)}
    longest_first = sorted({*signs, *filter(str.strip, control_tokens)}, key=len, reverse=True)
    # Inside a word, as in "context:", a marker is only text.
    escaped = [rf"{re.escape(word)}|(?<![a-zA-Z])(?i:{re.escape(word)})" for word in longest_first]
    return re.compile("|".join([*escaped, _CONTROL_TOKENS]))


def _broken_up(found: re.Match[str]) -> str:
    sign = found[0]
    return (
        " "
        if len(sign) == 1
        else f"{sign[:-1]} -"
        if sign.endswith(":")
        else f"{sign[0]} {sign[1:]}"
    )


def plain_text(messages: Sequence[Message]) -> str:
    """Returns a prompt without a chat template: the system message, if any, heads the text."""
    return "\n\n".join(message.content for message in messages)
