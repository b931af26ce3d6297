"""Queries that share a prefix, against one `generate` call a query, at M = 19."""

import argparse
import dataclasses
import time

import torch
import transformers
from timing import machine

import iccl_jax as iccl
from iccl_jax._src.llm.backends.backend import Request
from iccl_jax._src.llm.experiment import prepare

PEER_QUERIES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", default="iccl:demo")
    parser.add_argument("--queries", type=int, default=40)
    settings = iccl.LLMSettings(**vars(parser.parse_args()), examples=(19,), draws=1)
    experiment = prepare(settings)
    prompts = experiment.prompts(next(group for group in experiment.groups() if group.condition == "final"))
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(settings.model, dtype="float32"),
        experiment.encoder.tokenizer,
    )
    print(
        f"{machine()}, torch {torch.__version__}; {len(prompts)} prompts of about "
        f"{experiment.encoder.length(prompts[0])} tokens"
    )
    start = time.perf_counter()
    for prompt in prompts[:PEER_QUERIES]:
        model.generate(
            **tokenizer(prompt, return_tensors="pt"), max_new_tokens=settings.max_new_tokens, do_sample=False
        )
    peer = (time.perf_counter() - start) / PEER_QUERIES
    print(f"One generate call a query: {peer:.2f} s a query")
    for scoring in ("likelihood", "generation"):
        own = prepare(dataclasses.replace(settings, scoring=(scoring,)))
        backend, start = own.backend(iccl.LLMRuntime(device="cpu")), time.perf_counter()
        answers = list(backend.answer(Request(prompts, own.candidates, scoring == "generation")))
        seconds = (time.perf_counter() - start) / len(answers)
        print(f"By {scoring}, prefix included: {seconds:.3f} s a query, {peer / seconds:.1f} times faster")


if __name__ == "__main__":
    main()
