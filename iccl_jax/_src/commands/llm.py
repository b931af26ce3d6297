"""`iccl llm`."""

import argparse
import dataclasses
import shlex
from pathlib import Path

from iccl_jax._src.commands.flags import add_flags, add_out, add_switch, from_flags
from iccl_jax._src.llm.preview import preview_llm
from iccl_jax._src.llm.run import as_text, evaluate_llm
from iccl_jax._src.llm.settings import DEFAULT_DRAWS, LLMRuntime, LLMSettings

EXAMPLE = (
    "iccl llm --model=HuggingFaceTB/SmolLM2-135M-Instruct --tasks=iccl:demo --examples=1,5 "
    "--out=results/llm"
)
_EXIT_STATUS = {None: 0, "safe": 0, "hurt": 3, "cannot_tell": 4}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/llm")
    add_switch(parser, "dry_run", "Print the totals and the prompts, and ask nothing.")
    add_flags(parser, LLMSettings)
    add_flags(parser, LLMRuntime)


def _larger_command(
    out: str, settings: LLMSettings, runtime: LLMRuntime, larger: LLMSettings
) -> str:
    """Returns the same command, with the queries and draws of `larger`."""
    draws = None if settings.draws is None and larger.draws == DEFAULT_DRAWS else larger.draws
    words = ["iccl", "llm", f"--out={out}"]
    for given in (dataclasses.replace(settings, queries=larger.queries, draws=draws), runtime):
        for field in dataclasses.fields(given):
            value = getattr(given, field.name)
            if value != field.default:
                text = ",".join(map(str, value)) if isinstance(value, tuple) else value
                words.append(f"--{field.name}" if value is True else f"--{field.name}={text}")
    return shlex.join(words)


def run(flags: argparse.Namespace) -> int:
    settings = from_flags(LLMSettings, flags)
    runtime = from_flags(LLMRuntime, flags)
    if flags.dry_run:
        totals, _, prompts = preview_llm(settings).partition("\n")
        print(flags.with_flags(totals), prompts, sep="\n")
        return 0
    result = evaluate_llm(flags.out, settings, runtime)
    print(flags.with_flags(as_text(result)))
    if result.next_settings:
        print("To ask more, and keep the answers so far, run:")
        print(f"  {_larger_command(flags.out, settings, runtime, result.next_settings)}")
    print(f"Open {Path(flags.out) / 'index.html'}")
    return _EXIT_STATUS[result.gate]
