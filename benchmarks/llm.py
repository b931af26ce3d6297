"""Queries that share a prefix, against lm-evaluation-harness and against `generate`."""

import argparse
import dataclasses
import functools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lm_eval
import lm_eval.api.task
import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from timing import machine

import iccl_jax as iccl
from iccl_jax._src.llm.experiment import Experiment, prepare
from iccl_jax._src.llm.replies import Answer

GENERATED_BY_PEER = 3


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def our_answers(experiment: Experiment, prompts: Sequence[str]) -> tuple[dict[str, Answer], float]:
    """Leaves out loading the model, as the peers' times do, but not the check of the tree."""
    assert experiment.model.network
    requests = [experiment.widest_request(0)._replace(prompt=prompt) for prompt in prompts]
    return timed(
        lambda: {request.prompt: answer for request, answer in experiment.model.answer([requests])}
    )


def harness_scores(peer: HFLM, prompts: Sequence[str], choices: Sequence[str]) -> np.ndarray:
    """Runs a multiple-choice task of the harness, from a local file of the prompts."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "prompts.jsonl"
        path.write_text(
            "".join(json.dumps({"prompt": prompt, "label": 0}) + "\n" for prompt in prompts)
        )
        task = {
            "task": "same_prompts",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "prompt",
            "doc_to_target": "label",
            "doc_to_choice": list(choices),
            "target_delimiter": "",
            "metric_list": [{"metric": "acc"}],
        }
        found = lm_eval.evaluate(
            peer,
            {"same_prompts": lm_eval.api.task.ConfigurableTask(config=task)},
            bootstrap_iters=0,
        )
    samples = sorted(found["samples"]["same_prompts"], key=lambda sample: sample["doc_id"])
    return np.array([[score for score, _ in sample["filtered_resps"]] for sample in samples])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", default="iccl:demo")
    parser.add_argument("--queries", type=int, default=40)
    settings = iccl.LLMSettings(**vars(parser.parse_args()), examples=(19,), draws=1)
    runtime = iccl.LLMRuntime(device="cpu")
    experiment = prepare(settings, runtime)
    peer = HFLM(settings.model, device="cpu", dtype="float32")
    protocol = experiment.protocol
    prompts = protocol.prompts(
        next(group for group in protocol.groups() if group.condition == "final")
    )
    count = len(prompts)
    length = experiment.model.format.length(prompts[0])
    print(
        f"{machine()}, torch {torch.__version__}, lm_eval {lm_eval.__version__}; {count} prompts "
        f"of {length} tokens"
    )

    # The harness gets only the task's own labels, although we score every task's.
    choices = list(experiment.grader.candidates(0, shown=()).values())
    theirs, peer_seconds = timed(lambda: harness_scores(peer, prompts, choices))
    answers, seconds = our_answers(experiment, prompts)
    gap = np.abs(
        [[answers[prompt].scores[choice] for choice in choices] for prompt in prompts] - theirs
    ).max()
    print(f"Likelihood: {seconds / count:.3f} s a query; the harness {peer_seconds / count:.2f} s")
    print(
        f"  {peer_seconds / seconds:.1f} times faster; log-likelihoods differ by at most {gap:.1e}"
    )

    writing = prepare(dataclasses.replace(settings, scoring=("generation",)), runtime)
    _, seconds = our_answers(writing, prompts)
    print(f"Generation: {seconds / count:.3f} s a query")
    stopping = {"stop_strings": list(writing.grader.stops[0].marks), "tokenizer": peer.tokenizer}
    for name, more in (
        ("one generate call a query", {}),
        ("the same, told our stop strings", stopping),
    ):
        options = {"max_new_tokens": settings.max_new_tokens, "do_sample": False, **more}
        calls = (
            functools.partial(
                peer.model.generate, **peer.tokenizer(p, return_tensors="pt"), **options
            )
            for p in prompts[:GENERATED_BY_PEER]
        )
        each = np.median([timed(call)[1] for call in calls])
        print(f"  {each * count / seconds:.1f} times faster than {name} ({each:.2f} s)")


if __name__ == "__main__":
    main()
