"""`iccl llm`."""

import argparse
from pathlib import Path

from iccl_jax._src.cli.flags import add_flags, add_out, add_switch, from_flags
from iccl_jax._src.llm.page import headlines
from iccl_jax._src.llm.run import evaluate_llm, preview_llm
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

EXAMPLE = "iccl llm --model=HuggingFaceTB/SmolLM2-135M-Instruct --tasks=iccl:demo --examples=1,5 --out=results/llm"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/llm")
    add_switch(parser, "dry_run", "Print the totals and the prompts, and ask nothing.")
    add_flags(parser, LLMSettings)
    add_flags(parser, LLMRuntime)


def run(flags: argparse.Namespace) -> None:
    settings, runtime = from_flags(LLMSettings, flags), from_flags(LLMRuntime, flags)
    if flags.dry_run:
        print(preview_llm(settings))
        return
    result = evaluate_llm(flags.out, settings, runtime)
    print(*headlines(result.outcomes, result.summary), f"Open {Path(flags.out) / 'index.html'}", sep="\n")
