"""`iccl prompt`."""

import argparse
from pathlib import Path

from iccl_jax._src.commands.flags import add_flags, add_out, add_switch, from_flags
from iccl_jax._src.llm.prompting.run import NAME, best_prompt, preview_prompt
from iccl_jax._src.llm.prompting.settings import PromptSettings
from iccl_jax._src.llm.settings import LLMRuntime

EXAMPLE = (
    "iccl prompt --model=HuggingFaceTB/SmolLM2-135M-Instruct --tasks=iccl:words --budget_tokens=300"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/prompt")
    add_switch(parser, "dry_run", "Print the most that the search would cost, and ask nothing.")
    add_flags(parser, PromptSettings)
    add_flags(parser, LLMRuntime)


def run(flags: argparse.Namespace) -> None:
    settings = from_flags(PromptSettings, flags)
    runtime = from_flags(LLMRuntime, flags)
    if flags.dry_run:
        totals, _, prompt = preview_prompt(settings).partition("\n")
        print(flags.with_flags(totals), prompt, sep="\n")
        return
    result = best_prompt(flags.out, settings, runtime)
    folder = Path(flags.out)
    content = result.prompt
    blocks = ", ".join(f"{name} ({content['examples'][name]})" for name in content["order"])
    layout = ", interleaved" if content["interleaved"] else ""
    print(f"{content['tokens']:,} tokens{layout}: {blocks}")
    print(result.headline)
    print(f"The prompt is in {folder / NAME}. Open {folder / 'index.html'}")
