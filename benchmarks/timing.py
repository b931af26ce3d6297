"""Clocks that the benchmarks share."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Process(NamedTuple):
    seconds: float
    peak_gigabytes: float
    output: str


def median_seconds(work: Callable[[], Any], repeats: int = 5) -> float:
    """Times `work` after one call that compiles it."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def whole_process(
    *arguments: object, checkout: Path | None = None, cache: Path | None = None
) -> Process:
    """Times a Python process from start to exit.

    Unless `cache` is given, it has an empty compilation cache.
    """
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as output:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache or empty)}
        environment |= {"PYTHONPATH": str(checkout)} if checkout else {}
        start = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)], stdout=output, env=environment, cwd=checkout
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise subprocess.CalledProcessError(child.returncode, child.args)
        output.seek(0)
        return Process(
            seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), output.read()
        )


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """The `main` of a benchmark, whose `--only` picks some of its parts."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=list(by_name), nargs="+", default=list(by_name))
    names = parser.parse_args().only
    print(machine(), flush=True)
    for name in names:
        by_name[name]()


def machine() -> str:
    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}"
