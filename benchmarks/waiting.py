"""How long a user waits for each command, beside the last release."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from release import compare, in_checkout, released_checkout, show
from timing import run_parts, whole_process

ICCL = ("-m", "iccl_jax")
EVALUATE = (*ICCL, "evaluate", "--model=iccl:task-sequences-d5")
BARE_JAX = "import jax.numpy as jnp; print(jnp.ones(3) + 1)"
THREE_ERRORS = """
import iccl_jax as iccl
tasks = iccl.linear_tasks([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]])
for error in (iccl.generalization, iccl.forgetting, iccl.final_error):
    print(error(tasks, 20, train_length=40).total)
"""


def weights_flag(folder: str, tasks: int, dims: int) -> str:
    path = Path(folder) / f"{tasks}_{dims}.csv"
    np.savetxt(path, np.random.default_rng(0).normal(size=(tasks, dims)), delimiter=",", fmt="%.5f")
    return f"--weights={path}"


def first_answers() -> None:
    bare = statistics.median(whole_process("-c", BARE_JAX).seconds for _ in range(3))
    print(f"Bare JAX: {bare:.2f} s")
    with released_checkout() as released, tempfile.TemporaryDirectory() as folder:
        jobs = {
            "The three errors": ("-c", THREE_ERRORS),
            "plan": (*ICCL, "plan", weights_flag(folder, 3, 4)),
        }
        for name, arguments in jobs.items():
            print(
                f"  {compare(name, released, *arguments, repeats=3) / bare:.2f} times bare JAX's "
                "start"
            )


def large_plans() -> None:
    with released_checkout() as released, tempfile.TemporaryDirectory() as folder:
        for dims in (200, 2000):
            compare(
                f"plan, 5 tasks, d = {dims}", released, *ICCL, "plan", weights_flag(folder, 5, dims)
            )
        # Here the release takes several minutes at d = 200 already.
        for dims in (200, 2000):
            seconds = whole_process(*ICCL, "plan", weights_flag(folder, 50, dims)).seconds
            print(f"plan, 50 tasks, d = {dims}: {seconds:.1f} s")


def growing_page(name: str, *arguments: str) -> None:
    """Times a command that writes a page, and how soon that has a figure."""
    with released_checkout() as released, tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "index.html"
        start = time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(whole_process, *arguments, f"--out={folder}")
            while not (run.done() or (page.exists() and "<img" in page.read_text("utf-8"))):
                time.sleep(0.2)
            print(f"{name}: the first figure after {time.perf_counter() - start:.1f} s")
        show(name, [run.result()], [in_checkout(released, *arguments, "--out={out}")])


def evaluate() -> None:
    growing_page("evaluate", *EVALUATE)


def evaluate_again() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder) / "cache"
        known = 0
        for count in (8, 9):
            flags = [f"--out={folder}/{count}", "--num_tasks=3", f"--examples={count}"]
            seconds = whole_process(*EVALUATE, *flags, cache=cache).seconds
            programs = len(list(cache.glob("*-cache")))
            print(f"evaluate at M = {count}: {seconds:.1f} s, {programs - known} programs compiled")
            known = programs


def report() -> None:
    growing_page("reproduce", *ICCL, "reproduce")


def tests() -> None:
    with released_checkout() as released:
        compare(
            "make test",
            released,
            "-m",
            "pytest",
            "-q",
            "--numprocesses=2",
            "--dist=loadfile",
            "-m",
            "not long",
        )


if __name__ == "__main__":
    run_parts(__doc__, first_answers, large_plans, evaluate, evaluate_again, report, tests)
