"""Tasks with inputs or a loss of their own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_within_errors

import iccl_jax as iccl
from iccl_jax._src.measure.datasets import summarized
from iccl_jax._src.measure.influence import influence_on
from iccl_jax._src.measure.resemblance import classical_learners

SCALES = np.array([1.0, 3.0, 0.5])


@dataclasses.dataclass(frozen=True)
class AbsoluteLoss(iccl.Loss):
    def __call__(self, predictions, targets):
        return jnp.abs(predictions - targets)


@iccl.pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Scaled(iccl.Tasks):
    """y = x, where each task draws x with its own spread."""

    scales: jax.Array
    has_own_probes = True
    loss = AbsoluteLoss()

    def inputs(self, key, task):
        return self.scales[task, None] * jax.random.normal(key, (len(task), 1))

    def labels(self, key, xs):
        return jnp.broadcast_to(xs[:, 0], (len(self), len(xs)))

    def linear_part(self):
        return jnp.ones((len(self), 1))


@pytest.fixture
def tasks():
    return Scaled(jnp.eye(1), jnp.zeros(3), jnp.asarray(SCALES))


def test_each_task_is_asked_about_its_own_inputs_and_scored_by_its_loss(tasks):
    learners = {"half": lambda xs, ys: xs[..., 0] / 2, "exact": iccl.least_squares()}
    found = iccl.evaluate(
        learners, tasks, 2, past_queries="labelled", num_prompts=2048, num_probes=2
    ).by_task
    half = found.sel(learner="half")
    for name in ("generalization", "final_error", "error_alone"):
        assert_within_errors(half[name], half[f"{name}_se"], SCALES / 2 * (2 / np.pi) ** 0.5)
    np.testing.assert_allclose(found.sel(learner="exact").final_error, 0, atol=1e-5)
    assert not half.forgetting.any()


def test_only_such_tasks_give_probes_and_final_predictions_a_task_axis(tasks):
    for own, shape in ((tasks, (4, 3, 2)), (iccl.linear_tasks(np.ones((3, 1))), (4, 2))):
        prompts = iccl.sample_prompts(
            jax.random.key(0), own, iccl.sequence_layout(3, 2), num_prompts=4, num_probes=2
        )
        assert prompts.probes.shape == (*shape, 1)
        assert (
            iccl.prompt_errors(iccl.averaging(), prompts, transfer=False).final_prediction.shape
            == shape
        )


def test_closed_forms_refuse_them(tasks):
    with pytest.raises(iccl.InputError, match="share their inputs"):
        iccl.generalization(tasks, 2, train_length=4)


def test_dead_dimensions_count_for_no_influence_and_have_classical_learners():
    tasks = iccl.linear_tasks(np.ones((1, 4)), covariance=np.diag([1.0, 1, 0, 0]))
    found = summarized(influence_on(iccl.ridge(1e-4), tasks, 10, 1024, 0))
    assert_within_errors(found.influence, found.influence_se, 1 / 10)
    assert "attention" in classical_learners(tasks)
    with pytest.raises(iccl.InputError, match="without cues"):
        iccl.resemblance(iccl.ridge(1.0), iccl.with_cues(tasks), 3)
