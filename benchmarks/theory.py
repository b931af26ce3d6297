"""The sweep, the exact sampler, the planner and the calibration, each beside a peer."""

import argparse
import functools
import math
import tempfile
import time

import jax
import numpy as np
from timing import machine, median_seconds, whole_process

import iccl_jax as iccl
from iccl_jax._src.sweeps import compute
from iccl_jax._src.tasks.orders import Orders

TASKS, DIMS, LENGTH = 8, 20, 40
EXAMPLES = np.arange(1, 21, dtype=np.float32)
REFERENCE = ["--num_tasks=8", "--dims=20", "--train_length=40", "--geometry=drift", "--orders=all", "--examples=1:20"]


def numpy_cell(weights: np.ndarray, count: float) -> np.ndarray:
    """The three errors of one order at one M, for the identity covariance, as one would first write them."""
    shrink, size = 1 / (1 + (1 + DIMS) / LENGTH), TASKS * (count + 1) + 1
    variances, errors = shrink**2 * (DIMS + 1) * np.sum(weights**2, axis=1), []
    for task in range(TASKS):
        own, final = (np.arange(TASKS) <= task) / ((task + 1) * (count + 1)), np.full(TASKS, 1 / size)
        rows = ((own, weights[task]), (final - own, 0), (final, weights[task]))
        errors.append(
            [count * w**2 @ variances + np.sum((count * shrink * w @ weights - target) ** 2) for w, target in rows]
        )
    return np.transpose(errors)


def inner_computation() -> None:
    weights = iccl.task_weights(jax.random.key(0), "drift", num_tasks=TASKS, dims=DIMS, degrees=30)
    tasks, layer, orders = (
        iccl.linear_tasks(weights),
        iccl.one_layer(train_length=LENGTH),
        Orders(TASKS).between(0, 8192),
    )
    ours = functools.partial(compute.predict, layer, tasks, EXAMPLES, orders, (16, 128))
    obvious, rows = jax.jit(compute.by_public_methods), np.asarray(weights, float)
    cells, names = len(orders) * len(EXAMPLES), ("generalization", "forgetting", "final_error")
    source = np.ones((3, cells, TASKS), np.float32)

    def loop() -> np.ndarray:
        return np.array([[numpy_cell(rows[order], float(m)) for m in EXAMPLES] for order in orders[::256]])

    found = np.concatenate([np.stack([shard[name] for name in names], axis=2) for shard in ours()])
    print(f"Largest relative gap to float64: {np.abs(found[::256] / loop() - 1).max():.1e}")
    seconds = median_seconds(ours, 15)
    print(f"Inner computation: {cells / seconds / 1e6:.1f} million cells a second")
    print(
        f"  {median_seconds(lambda: obvious(layer, tasks, EXAMPLES, orders)) / seconds:.1f} times faster than "
        "jit(vmap(...))"
    )
    print(f"  {256 * median_seconds(loop, 3) / seconds:,.0f} times faster than a NumPy loop")
    print(f"  {seconds / median_seconds(source.copy, 15):.1f} times slower than copying its output to fresh memory")


def whole_sweeps() -> None:
    for name, degrees in (("The reference sweep", "0:90:15"), ("Ten times that", "0:69")):
        with tempfile.TemporaryDirectory() as folder:
            process = whole_process("-m", "iccl_jax", "sweep", f"--out={folder}", *REFERENCE, f"--degrees={degrees}")
        print(f"{name}: {process.seconds:.1f} s, {process.peak_gigabytes:.2f} GB")


def sampler() -> None:
    tasks, count = iccl.linear_tasks(np.random.default_rng(0).normal(size=(5, DIMS))), 1000
    layer, layout = (
        iccl.linear_attention(*iccl.layers.optimal_weights(np.eye(DIMS), train_length=LENGTH)),
        iccl.sequence_layout(5, count),
    )
    exact = jax.jit(lambda key: iccl.sample_errors(key, tasks, count, train_length=LENGTH, num_samples=16384))
    literal = jax.jit(
        lambda key: iccl.prompt_errors(layer, iccl.sample_prompts(key, tasks, layout, num_prompts=64), transfer=False)
    )
    ours, theirs = (
        median_seconds(functools.partial(f, jax.random.key(0))) / n for f, n in ((exact, 16384), (literal, 64))
    )
    print(f"The sampler at M = {count}: {theirs / ours:,.0f} times faster than building the prompts")


def planner() -> None:
    for count in (16, 20):
        weights, layer = np.random.default_rng(0).normal(size=(count, DIMS)), iccl.one_layer(train_length=LENGTH)
        jax.clear_caches()
        start = time.perf_counter()
        iccl.best_order(iccl.linear_tasks(weights), np.arange(count) + 5, predictor=layer)
        seconds = time.perf_counter() - start
        orders = np.tile(np.arange(count), (4096, 1))
        brute = jax.jit(
            jax.vmap(lambda order, w=weights, one=layer: one.generalization(iccl.linear_tasks(w)[order], 9).total.sum())
        )
        years = median_seconds(functools.partial(brute, orders)) / len(orders) * math.factorial(count) / 3.156e7
        print(
            f"best_order of {count} tasks: {seconds:.1f} s with compilation; trying every order would take {years:.2g} "
            "years"
        )


def calibration() -> None:
    for name, count, examples, noise in (("task-sequences-d5", 4, 9, 0.1), ("linear", 5, 19, 0.0)):
        model, start = iccl.load_model(f"iccl:{name}"), time.perf_counter()
        iccl.calibrate(model, dims=model.dims, num_tasks=count, num_examples=examples, noise_std=noise)
        print(f"calibrate iccl:{name}: {time.perf_counter() - start:.0f} s")


def report() -> None:
    with tempfile.TemporaryDirectory() as folder:
        process = whole_process("-m", "iccl_jax", "reproduce", f"--out={folder}")
    print(f"iccl reproduce: {process.seconds:.0f} s, {process.peak_gigabytes:.2f} GB")


def main() -> None:
    parts = {part.__name__: part for part in (whole_sweeps, report, planner, inner_computation, sampler, calibration)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    names = parser.parse_args().only
    print(machine())
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
