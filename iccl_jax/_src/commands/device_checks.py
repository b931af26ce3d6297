"""The main computations on JAX's devices, each against float64 on the host."""

import dataclasses
import functools
import itertools
import math
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from iccl_jax._src.base.devices import float64_on_host
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.metrics import OBJECTIVES
from iccl_jax._src.learners.baselines import least_squares
from iccl_jax._src.networks import network
from iccl_jax._src.networks.architecture import Params, Precision
from iccl_jax._src.networks.stack import BLOCKS
from iccl_jax._src.predictors.least_squares import pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.predictor import metrics_of, predict
from iccl_jax._src.storage import checkpoints, files
from iccl_jax._src.sweeps.build import make_grid
from iccl_jax._src.sweeps.predict import PredictedCells
from iccl_jax._src.sweeps.run import sweep
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.samplers import sample_batch
from iccl_jax._src.training.cohort import make_stepper, run_numbers
from iccl_jax._src.training.curriculum import Stage
from iccl_jax._src.training.optimizers import Rates
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolving import resolve
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.step import State, Stretch, choose_precision

# Float32 rounds to 6e-8, TF32 to 5e-4 and bfloat16 to 4e-3. Each tolerance lies well between a
# format and the next.
_FLOAT32 = 2e-5
_BFLOAT16 = 5e-2
_SECONDS_TIMED = 0.5
# Interleaved tokens always come in an even number. Fused kernels refuse the odd one of paired
# tokens.
_PROMPTS = (("interleaved", 11), ("paired", 11), ("paired", 12))


class _Trial(NamedTuple):
    """What the devices gave, what they should have, and a function that does `amount` of that work
    again.
    """

    found: Any
    expected: Any
    work: Callable[[], Any]
    amount: float


@dataclasses.dataclass(frozen=True)
class Finding:
    """`gap` is the largest error of any array, as a share of that array's largest value.

    `error` is a crash's text.
    """

    name: str
    passed: bool
    tolerance: float
    unit: str
    gap: float | None = None
    throughput: float | None = None
    error: str | None = None


def _on_host(function: Callable[..., Any], *arguments: Any) -> Any:
    doubles = jax.tree.map(lambda array: np.array(array, float), arguments)
    with float64_on_host():
        return jax.device_get(jax.jit(function)(*doubles))


def _closed_forms() -> _Trial:
    generator = np.random.default_rng(0)
    dims = 16
    weights, factor = (
        generator.normal(size=(rows, dims)).astype(np.float32) for rows in (8, 4 * dims)
    )
    arguments = weights, factor.T @ factor / len(factor), np.arange(20, 1044, dtype=np.float32)

    def errors(weights: jax.Array, covariance: jax.Array, examples: jax.Array) -> list[jax.Array]:
        tasks = linear_tasks(weights, covariance=covariance, noise_std=0.1)
        predictors = one_layer(train_length=40, decay=0.99), pooled_least_squares()
        return jax.vmap(
            lambda m: [
                predict(p, name, tasks, m).total for p in predictors for name in metrics_of(p)
            ]
        )(examples)

    work = functools.partial(jax.jit(errors), *arguments)
    return _Trial(work(), _on_host(errors, *arguments), work, len(arguments[-1]))


def _sweep() -> _Trial:
    """Without decay the cells are gathered from a table, and with it they are computed.

    Both are compared.
    """
    settings = SweepSettings(num_tasks=7, degrees=(30,), decay=(0.95, 1), train_length=(40,))
    grid = make_grid(settings, None, {})
    with tempfile.TemporaryDirectory() as folder:
        cells = sweep(folder, settings).isel(degrees=0, order=slice(None, None, 97)).load()

    def errors(weights: jax.Array, decays: jax.Array) -> dict[str, jax.Array]:
        def cell(decay: jax.Array, order: jax.Array, examples: jax.Array) -> dict[str, jax.Array]:
            layer = one_layer(train_length=40, decay=decay)
            return {
                name: predict(layer, name, linear_tasks(weights)[order], examples).total
                for name in OBJECTIVES
            }

        for axes in ((None, None, 0), (None, 0, None), (0, None, None)):
            cell = jax.vmap(cell, axes)
        return cell(decays, cells.task.values.astype(np.int32), cells.examples.values)

    expected = _on_host(
        errors, grid.tasks_at(grid.task_point(30)).linear_part(), cells.decay.values
    )
    work = functools.partial(PredictedCells(grid).between, (0, 0, 0), 30, 0, grid.orders.count)
    return _Trial(
        {name: cells[name].values for name in OBJECTIVES}, expected, work, grid.cells // 2
    )


def _least_squares() -> _Trial:
    generator = np.random.default_rng(0)
    dims = 20
    xs, ys = (
        generator.normal(size=shape).astype(np.float32) for shape in ((32, 61, dims), (32, 61))
    )
    # Far from d points, where a fit is well conditioned.
    points = [dims // 2, 3 * dims]
    expected = [
        [x[n] @ np.linalg.lstsq(x[:n], y[:n])[0] for n in points]
        for x, y in zip(xs.astype(float), ys, strict=True)
    ]
    work = functools.partial(least_squares(), jax.device_put(xs), jax.device_put(ys))
    return _Trial(np.asarray(work())[:, points], np.array(expected), work, ys.size)


def _plain_descent(_: Rates) -> optax.GradientTransformation:
    return optax.sgd(1.0)


def _training_step(precision: Precision, network_name: str, tokens: str, points: int) -> _Trial:
    """Under plain descent at the rate 1, a step takes exactly the gradient off the weights."""
    settings = resolve(
        TrainSettings(
            dims=5, points=points, margin=0, layers=1, network=network_name, tokens=tokens
        )
    )
    shape = settings.architecture
    params = make_recipe(settings).initial_params(0, shape)
    stepper = dataclasses.replace(
        make_stepper(settings, splits_batch=True), precision=precision, optimizer=_plain_descent
    )
    stretch = Stretch.of(1, [Stage(settings.dims, points, points)])
    run = State(params, optax.sgd(1.0).init(params)), run_numbers(settings)

    def work() -> tuple[State, jax.Array]:
        return stepper.advance(
            *jax.tree.map(lambda leaf: np.asarray(leaf)[None], run), None, stretch
        )

    def loss(params: Params, xs: jax.Array, ys: jax.Array) -> jax.Array:
        return ((network.predict(params, xs, ys, shape, Precision("float64")) - ys) ** 2).mean()

    def joined(tree: Params) -> np.ndarray:
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)

    batch = sample_batch(
        seeded_key(0, Stream.TRAINING), settings.training_sampler(), 1, settings.batch_size, points
    )
    exact_loss, gradient = _on_host(jax.value_and_grad(loss), params, *batch)
    state, found_loss = work()
    return _Trial(
        (found_loss[0, 0], joined(params) - joined(state.params)),
        (exact_loss, joined(gradient)),
        work,
        1,
    )


def _checkpoint() -> _Trial:
    settings = resolve(TrainSettings(size="standard"))
    params = make_recipe(settings).initial_params(0, settings.architecture)
    trees = {"params": jax.device_put(params)}

    def work() -> Params:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = checkpoints.Checkpoint(Path(folder), 1)
            checkpoints.save(checkpoint, trees, trained_points=1)
            return jax.device_put(checkpoints.load(checkpoint, trees)[0]["params"])

    return _Trial(work(), params, work, sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6)


def _gap(found: Any, expected: Any) -> float:
    def of_array(found: Any, expected: np.ndarray) -> float:
        return np.abs(np.asarray(found, float) - expected).max() / (np.abs(expected).max() or 1)

    return float(np.max(jax.tree.leaves(jax.tree.map(of_array, found, expected))))


def _throughput(trial: _Trial) -> float:
    jax.block_until_ready(trial.work())  # This call may still compile.
    start = time.perf_counter()
    calls = 0
    while (seconds := time.perf_counter() - start) < _SECONDS_TIMED:
        jax.block_until_ready(trial.work())
        calls += 1
    return calls * trial.amount / seconds


def _finding(name: str, check: Callable[[], _Trial], tolerance: float, unit: str) -> Finding:
    try:
        trial = check()
        gap = _gap(trial.found, trial.expected)
        throughput = _throughput(trial)
    except (
        Exception
    ) as error:  # Whatever a device raises is a finding, and the other checks should still run.
        return Finding(
            name, False, tolerance, unit, error=f"{type(error).__name__}: {error!s:.1000}"
        )
    if not math.isfinite(gap):
        return Finding(name, False, tolerance, unit, error="The result holds NaN or infinity.")
    return Finding(name, gap <= tolerance, tolerance, unit, gap, throughput)


def examine() -> Iterator[Finding]:
    """Yields each check's finding as soon as it is known."""
    yield _finding("closed forms", _closed_forms, _FLOAT32, "values of M")
    yield _finding("sweep", _sweep, _FLOAT32, "decayed cells")
    yield _finding("least squares", _least_squares, _FLOAT32, "fits")
    usual = choose_precision(
        "auto", "fast", resolve(TrainSettings()).architecture, jax.local_devices()[0]
    )
    for precision, name, (tokens, points) in itertools.product(
        dict.fromkeys([Precision(), usual]), BLOCKS, _PROMPTS
    ):
        yield _finding(
            f"{name}, {points} {tokens}, {precision.dtype}",
            functools.partial(_training_step, precision, name, tokens, points),
            _FLOAT32 if precision == Precision() else _BFLOAT16,
            "steps",
        )
    yield _finding("checkpoint", _checkpoint, 0.0, "MB saved and loaded")


def machine() -> dict[str, Any]:
    """Returns what a bug report needs.

    Only settings that change how JAX computes are taken from the environment.
    """
    names = (
        "JAX_PLATFORMS",
        "JAX_ENABLE_X64",
        "JAX_DEFAULT_MATMUL_PRECISION",
        "XLA_FLAGS",
        "NVIDIA_TF32_OVERRIDE",
    )
    return {
        "versions": files.versions(),
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "backend": " ".join(jax.devices()[0].client.platform_version.split()),
        "devices": [f"{device} ({device.device_kind})" for device in jax.devices()],
        "environment": {name: os.environ[name] for name in names if name in os.environ},
    }
