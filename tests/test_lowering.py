"""Every main path lowers for CUDA and TPU, without float64, and with float32 products at full
precision.
"""

import functools

import jax
import numpy as np
import pytest

import iccl_jax as iccl
from iccl_jax._src.learners.cue_adapters import under_one_cue
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.planning.order import _last_place_costs
from iccl_jax._src.predictors.predictor import metrics_of, predict
from iccl_jax._src.predictors.reordering import in_any_order, placement_cost
from iccl_jax._src.sweeps.build import make_grid
from iccl_jax._src.sweeps.predict import PredictedCells, _gathered, _placements
from iccl_jax._src.training import optimizers
from iccl_jax._src.training.cohort import fresh_state, make_stepper, run_numbers
from iccl_jax._src.training.curriculum import Stage
from iccl_jax._src.training.resolving import resolve
from iccl_jax._src.training.step import Stretch

WEIGHTS = np.arange(10, dtype=np.float32).reshape(2, 5)
COVARIANCE = np.eye(5, dtype=np.float32) + 0.1
LAYER = iccl.one_layer(train_length=8)
PREDICTORS = {
    "layer": LAYER,
    "decayed": iccl.one_layer(train_length=8, decay=0.9),
    "pooled": iccl.pooled_least_squares(),
    "delta": iccl.delta_layer(0.5),
}
LEARNERS = {
    "attention": lambda: iccl.linear_attention(
        *iccl.layers.optimal_weights(np.eye(5), train_length=8), decay=0.9
    ),
    "gpt2": lambda: iccl.load_model("iccl:single-task-d5"),
    "llama": lambda: under_one_cue(iccl.load_model("iccl:cued-d5")),
    "cued_ridge": lambda: iccl.cued_ridge(0.1, cue_dims=1),
    "least_squares": iccl.least_squares,
    "ridge": lambda: iccl.ridge(0.1),
    "lasso": lambda: iccl.lasso(0.1),
    "averaging": iccl.averaging,
    "gradient_descent": lambda: iccl.gradient_descent(2, 0.1),
    "nearest_neighbors": iccl.nearest_neighbors,
    "delta_rule": lambda: iccl.delta_rule(0.5),
    "recursive_least_squares": lambda: iccl.recursive_least_squares(0.9),
    "recall_filter": lambda: iccl.recall_filter(0.1, 0.5, noise_std=0.1),
    "change_point": lambda: iccl.change_point(0.1, noise_std=0.1),
}


def tasks(weights=WEIGHTS, covariance=COVARIANCE):
    return iccl.linear_tasks(weights, covariance=covariance, noise_std=0.1)


def closed_form(predictor):
    def total(weights, covariance, examples):
        return sum(
            predict(predictor, name, tasks(weights, covariance), examples).total.sum()
            for name in metrics_of(predictor)
        )

    varied = (0, 1) if isinstance(predictor, iccl.DeltaLayer) else (0, 1, 2)
    return jax.value_and_grad(total, varied), (WEIGHTS, COVARIANCE, 9.0)


def planning(predictor):
    cost = placement_cost(predictor, "generalization", tasks(), np.array([9.0, 9.0]))
    errors = in_any_order(predictor, "generalization", tasks())
    return (
        lambda sets, order, counts: (
            _last_place_costs(cost, sets, 2, np.dtype("float32")),
            errors(order, counts),
        ),
        (np.arange(4), np.arange(2), np.full(2, 9.0)),
    )


def sweep(predictor):
    grid = make_grid(iccl.SweepSettings(num_tasks=2, dims=5, predictor=predictor), None, {})
    program = PredictedCells(grid).program
    blocks = np.array([[[0, 1], [1, 0]]])

    def cells(tasks, blocks, table):
        return program({}, tasks, blocks, (1, 1)), _gathered(
            {"error": table}, _placements(2)[2], blocks[0]
        )

    return cells, (tasks(), blocks, np.ones((4, 3)))


def evaluation(make_learner):
    def errors(key, learner):
        cue_dims = getattr(learner, "cue_dims", 0)
        own = iccl.with_cues(tasks(), np.ones((2, cue_dims))) if cue_dims else tasks()
        prompts = iccl.sample_prompts(
            key, own, iccl.sequence_layout(2, 3), num_prompts=2, num_probes=2
        )
        return iccl.prompt_errors(learner, prompts), learner(prompts.xs, prompts.ys)

    return errors, (jax.random.key(0), make_learner())


def training(recipe_name, dtype="float32", runs=1, **more):
    settings = {"dims": 3, "layers": 1, "batch_size": 8, "change_rate": 0.1, "steps": 10} | more
    run = resolve(iccl.TrainSettings(recipe=recipe_name, precision=dtype, **settings))
    state = jax.eval_shape(
        lambda params: fresh_state(run, params), abstract_params(run.architecture)
    )
    states = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((runs, *leaf.shape), leaf.dtype), state)
    numbers = jax.tree.map(lambda leaf: np.stack([leaf] * runs), run_numbers(run))
    stretch = Stretch.of(1, [Stage(3, run.points, run.points)])
    return lambda *arguments: make_stepper(run).advance(*arguments), (
        states,
        numbers,
        None,
        stretch,
    )


def sampler():
    return lambda key: iccl.sample_errors(key, tasks(), 9, train_length=8, num_samples=4), (
        jax.random.key(0),
    )


def pretraining():
    def trained(key, w, v):
        return iccl.pretraining.train_layer(
            key, w, v, COVARIANCE, train_length=8, steps=2, batch_size=2
        )

    return trained, (jax.random.key(0), *np.ones((2, 6, 6), np.float32))


PATHS = {
    **{
        f"closed form, {name}": functools.partial(closed_form, one)
        for name, one in PREDICTORS.items()
    },
    **{f"sweep, {name}": functools.partial(sweep, one) for name, one in PREDICTORS.items()},
    **{
        f"planning, {name}": functools.partial(planning, PREDICTORS[name])
        for name in ("layer", "pooled")
    },
    **{
        f"evaluation, {name}": functools.partial(evaluation, make)
        for name, make in LEARNERS.items()
    },
    **{f"training, {name}": functools.partial(training, name) for name in ("fast", "garg")},
    "training, three runs at once": functools.partial(training, "fast", runs=3),
    "sampler": sampler,
    "pretraining": pretraining,
}


@pytest.fixture
def lowered(monkeypatch):
    def lines(function, arguments):
        # The code picks some algorithms by the back end. No other test has these shapes, so none
        # shares the traces.
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            traced = jax.jit(function).trace(*arguments)
            texts = [
                traced.lower(lowering_platforms=(platform,)).as_text()
                for platform in ("cuda", "tpu")
            ]
        return "\n".join(texts).splitlines()

    return lines


@pytest.mark.parametrize("name", PATHS)
def test_a_main_path(lowered, name):
    lines = lowered(*PATHS[name]())
    assert not [line for line in lines if "f64" in line or "lapack" in line]
    assert not [line for line in lines if "dot_general" in line and "HIGHEST" not in line]


def test_bfloat16_training(lowered):
    assert any(
        "dot_general" in line and "bf16" in line for line in lowered(*training("fast", "bfloat16"))
    )


def test_muon_has_as_many_products_for_any_number_of_layers():
    def products(layers):
        params = abstract_params(resolve(iccl.TrainSettings(layers=layers)).architecture)
        optimizer = optimizers.muon(optimizers.Rates(np.float32(0.01), np.int32(10)))
        traced = jax.jit(optimizer.update).trace(
            params, jax.eval_shape(optimizer.init, params), params
        )
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("dot_general")

    assert 0 < products(1) == products(12) <= 4 * 3
