"""`iccl llm`."""

import argparse
from pathlib import Path

from iccl_jax._src.commands.flags import add_flags, add_out, add_switch, from_flags
from iccl_jax._src.llm.preview import preview_llm
from iccl_jax._src.llm.run import as_text, evaluate_llm
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

EXAMPLE = "iccl llm --model=HuggingFaceTB/SmolLM2-135M-Instruct --tasks=iccl:demo --examples=1,5 --out=results/llm"
_GATE_FAILED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/llm")
    add_switch(parser, "dry_run", "Print the totals and the prompts, and ask nothing.")
    add_flags(parser, LLMSettings)
    add_flags(parser, LLMRuntime)


def run(flags: argparse.Namespace) -> int:
    settings, runtime = from_flags(LLMSettings, flags), from_flags(LLMRuntime, flags)
    if flags.dry_run:
        print(preview_llm(settings))
        return 0
    result = evaluate_llm(flags.out, settings, runtime)
    print(as_text(result), f"Open {Path(flags.out) / 'index.html'}", sep="\n")
    return _GATE_FAILED if result.fails_gate else 0
