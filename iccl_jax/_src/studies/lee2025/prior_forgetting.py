"""Prior forgetting and in-context overfitting (Lee 2025), in three models."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base.compiling import formula_jit, light_jit
from iccl_jax._src.base.keys import Stream, derived_seed, seeded_key
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.learners import two_parameter
from iccl_jax._src.learners.interface import Learner, predict_probes
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.datasets import along, ci95, noted, summarized
from iccl_jax._src.measure.strengths import strengths
from iccl_jax._src.report import claims, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.report.tables import mean_cell
from iccl_jax._src.studies.lee2025.setup import DIMS, EXAMPLES, MEAN, PRIOR, SETTING, TASK_STD
from iccl_jax._src.studies.study import Context, Study, made_with, recorded
from iccl_jax._src.tasks.noncentral import sample_prompts
from iccl_jax._src.theory.two_parameter import flow, losses
from iccl_jax._src.training.layer import descend
from iccl_jax._src.training.loop import trajectories
from iccl_jax._src.training.settings import TrainSettings


@dataclasses.dataclass(frozen=True)
class _Design:
    """`training` is GPT-2's. All three models are trained up to the last of `measured_steps`."""

    training: TrainSettings
    runs: int
    measured_steps: tuple[int, ...]
    num_prompts: int


_STEPS = 800
_BATCH = 64
_TASKS = TrainSettings(
    dims=DIMS, points=EXAMPLES + 1, task_mean=tuple(MEAN.tolist()), task_std=TASK_STD
)
_FULL = _Design(
    # Without a margin, all three models train on prompts of the same length.
    dataclasses.replace(_TASKS, steps=_STEPS, margin=0, query_key_gain=1.0),
    runs=6,
    measured_steps=(0, 2, 4, 6, 9, 13, 18, 25, 35, 50, 70, 100, 140, 200, 280, 400, 560, _STEPS),
    num_prompts=512,
)
_TINY = _Design(
    dataclasses.replace(_TASKS, layers=1, width=8, steps=2, recipe="garg"), 2, (0, 2), 64
)
_FLOW_RATE = 0.002
_LAYER_RATE = 0.003
_LAYER_SCALE = 0.05
_LOSSES = {
    "train_loss": "good demonstrations (training loss)",
    "test_loss": "bad demonstrations (test loss)",
    "no_demonstrations_loss": "no demonstrations",
}
_STRENGTHS = {"prior": "strength of the prior", "context": "strength of the context"}
_STATEMENTS = {
    "training_loss_falls": "The training loss falls, early and late.",
    "test_loss_is_u_shaped": "Under concept shift the test loss falls and then rises.",
    "loss_gap_grows": "The gap between the test loss and the training loss grows.",
    "prior_forgetting": "The prior's strength rises, and then falls to under half of its peak.",
    "context_keeps_growing": (
        "The context's strength rises, and goes on rising after the prior's peak."
    ),
    "bad_demonstrations_serve_early": (
        "At the least test loss, no demonstrations < bad ones, which bring over half the gain of "
        "good ones."
    ),
    "bad_demonstrations_serve_late": (
        "At the end of training, no demonstrations < bad ones, which bring over half the gain of "
        "good ones."
    ),
}


def _measured(runs: Mapping[int, Sequence[Learner]], design: _Design) -> xr.Dataset:
    """`runs` holds each seed's learner at every measured step."""
    rows = [
        [
            strengths(
                learner, **PRIOR, num_examples=EXAMPLES, num_prompts=design.num_prompts, seed=seed
            )
            for learner in run
        ]
        for seed, run in runs.items()
    ]
    variables = {
        name: (("replicate", "step"), [[float(found[name]) for found in row] for row in rows])
        for name in (*_LOSSES, *_STRENGTHS)
    }
    return xr.Dataset(variables, {"step": list(design.measured_steps)})


def _linear_model(
    make: Callable[[Array], Learner],
    start: Callable[[PRNGKeyArray], Array],
    rate: float,
    seeds: Sequence[int],
    design: _Design,
) -> xr.Dataset:
    def loss(parameters: Array, key: PRNGKeyArray) -> Array:
        xs, ys = sample_prompts(key, **PRIOR, train_length=EXAMPLES, num_prompts=_BATCH)
        predictions = predict_probes(
            make(parameters), xs, ys, jnp.array([EXAMPLES]), xs[:, None, -1:]
        )
        return jnp.mean((predictions[:, 0, 0] - ys[:, -1]) ** 2)

    @light_jit
    def path(key: PRNGKeyArray) -> Array:
        start_key, training_key = jax.random.split(key)
        return descend(
            training_key, loss, start(start_key), optax.sgd(rate), design.measured_steps[-1] + 1
        )[1]

    paths = {seed: np.asarray(path(seeded_key(seed, Stream.TRAINING))) for seed in seeds}
    at_step = formula_jit(make)
    return _measured(
        {seed: [at_step(paths[seed][step]) for step in design.measured_steps] for seed in seeds},
        design,
    )


def _gpt2(
    context: Context, seeds: Sequence[int], design: _Design
) -> tuple[xr.Dataset, dict[str, str]]:
    """Returns the measurements, and the fingerprints of the trained models."""
    if not context.settings.rerun_recorded:
        log = recorded("prior_forgetting")
        own = log.sel(learner="gpt2_noncentral", drop=True)
        curves = xr.Dataset({name: own[f"{name}_replicates"] for name in (*_LOSSES, *_STRENGTHS)})
        return curves, json.loads(log.attrs.get("fingerprints", "{}"))
    runs: dict[int, list[TrainedModel]] = {seed: [] for seed in seeds}
    for seed, _, model in trajectories(design.training, seeds, design.measured_steps):
        runs[seed].append(model)
    return _measured(runs, design), {
        f"seed {seed}": digest(run[-1].params) for seed, run in runs.items()
    }


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    seeds = [derived_seed(context.settings.seed, Stream.RUNS, run) for run in range(design.runs)]
    gpt2, fingerprints = _gpt2(context, seeds, design)
    models = {
        "two_parameter": _linear_model(
            lambda theta: two_parameter.learner(theta[0], theta[1], MEAN),
            lambda _: jnp.zeros(2),
            _FLOW_RATE,
            seeds,
            design,
        ),
        "full_layer": _linear_model(
            lambda pair: two_parameter.layer(*pair),
            lambda key: _LAYER_SCALE * jax.random.normal(key, (2, DIMS + 1, DIMS + 1)),
            _LAYER_RATE,
            seeds,
            design,
        ),
        "gpt2_noncentral": gpt2,
    }
    steps = np.append(0, np.geomspace(0.5, _STEPS, 100))
    theta = formula_jit(flow)(_FLOW_RATE * steps, **PRIOR, train_length=EXAMPLES)
    exact = formula_jit(losses)(theta.alpha, theta.kappa, **PRIOR, train_length=EXAMPLES)
    curves = {
        "train_loss": exact.train,
        "test_loss": exact.test,
        "prior": -theta.alpha,
        "context": -theta.kappa,
    }
    dataset = summarized(along("learner", list(models), models.values()))
    dataset = dataset.merge(
        xr.Dataset(
            {f"exact_{k}": ("fine_step", np.asarray(v)) for k, v in curves.items()},
            {"fine_step": steps},
        )
    )
    dataset = made_with(dataset, design, fingerprints)
    remark = (
        "Recorded: GPT-2's curves come from a shipped log. experiments/prior_forgetting.py makes "
        "them again."
    )
    return dataset if context.settings.rerun_recorded else noted(dataset, remark)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, names, offset, label in zip(
        axes,
        (_LOSSES, _STRENGTHS),
        (0, len(_LOSSES)),
        ("MSE", "regression coefficient"),
        strict=True,
    ):
        for panel, learner in zip(row, dataset.learner.values, strict=True):
            part = dataset.sel(learner=learner)
            for index, (name, text) in enumerate(names.items(), offset):
                style.draw(
                    panel,
                    part.step,
                    part[name],
                    ci95(part, name),
                    style.look(text, index),
                    joined=learner != "two_parameter",
                )
                if learner == "two_parameter" and f"exact_{name}" in part:
                    style.draw(
                        panel,
                        part.fine_step,
                        part[f"exact_{name}"],
                        None,
                        style.Look("exact gradient flow", style.BLACK, ""),
                    )
            panel.set_xscale("symlog", linthresh=10)
            panel.xaxis.set_major_formatter("{x:g}")
            panel.set(
                xlabel="training step",
                ylabel=label,
                title=style.look(str(learner)).label,
                xlim=(-0.5, 1.2 * _STEPS),
            )
            panel.sharey(row[0])
        row[0].autoscale(axis="y")


def _contrasts(part: xr.Dataset) -> list[claims.Contrasts]:
    good, bad, none, prior, context = (
        part[f"{name}_replicates"] for name in (*_LOSSES, *_STRENGTHS)
    )
    start, low, peak, end = (
        {"step": at}
        for at in (
            0,
            claims.chosen_by_others(-bad, "step"),
            claims.chosen_by_others(prior, "step"),
            -1,
        )
    )

    def serve(at: Any) -> claims.Contrasts:
        return {
            "none minus bad": (none - bad)[at],
            "halfway minus bad": ((none + good) / 2 - bad)[at],
        }

    return [
        {"until the least test loss": good[start] - good[low], "after it": good[low] - good[end]},
        {"fall": bad[start] - bad[low], "rise": bad[end] - bad[low]},
        {"growth after the least test loss": (bad - good)[end] - (bad - good)[low]},
        {
            "rise": prior[peak] - prior[start],
            "half the peak minus the end": prior[peak] / 2 - prior[end],
        },
        {"in all": context[end] - context[start], "after the peak": context[end] - context[peak]},
        serve(low),
        serve(end),
    ]


def _claims(dataset: xr.Dataset) -> list[Claim]:
    return [
        Statement(*item, "Lee (2025)").judge(str(learner), contrasts)
        for learner in dataset.learner.values
        for item, contrasts in zip(
            _STATEMENTS.items(), _contrasts(dataset.sel(learner=learner)), strict=True
        )
    ]


def _finding(dataset: xr.Dataset) -> str:
    gpt2 = dataset.sel(learner="gpt2_noncentral")
    best = gpt2.sel(step=gpt2.test_loss.idxmin("step"))
    last = gpt2.isel(step=-1)

    def course(name: str) -> str:
        return f"from {mean_cell(name, 2)(best)} to {mean_cell(name, 2)(last)}"

    return (
        f"Between the steps {best.step.item()} and {last.step.item()}, the strength of a GPT-2's "
        f"prior goes {course('prior')}. Its training loss goes {course('train_loss')}, and its "
        f"loss after another task's examples {course('test_loss')}."
    )


STUDY = Study(
    name="prior_forgetting",
    title="Prior forgetting and in-context overfitting",
    caption=f"Three models trained on tasks that share a mean, at {SETTING}. The linear ones use "
    "plain SGD, and the tiny GPT-2 the fast recipe. Strengths are the coefficients of the "
    f"prediction on mu . x and w . x. Bars are 95% intervals over {_FULL.runs} seeds, each "
    "measured on its own prompts. A seed's peak is read at the step that the other seeds choose.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (2, dataset.sizes["learner"]),
    claims=_claims,
    finding=_finding,
    flags=("seed",),
    trial=functools.partial(_run, design=_TINY),
)
