import jax
import numpy as np
import pytest

import iccl_jax as iccl

EYE = np.eye(2)


def errors(examples=1, **options):
    return iccl.generalization(iccl.linear_tasks(EYE), examples, **({"train_length": 4} | options))


def weights(geometry, **options):
    return iccl.task_weights(jax.random.key(0), geometry, **({"num_tasks": 5, "dims": 5} | options))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("covariance", lambda: iccl.linear_tasks(EYE, covariance=[[1, 2], [2, 1]])),
        ("covariance", lambda: iccl.linear_tasks(EYE, covariance=[[1, 0.5], [0, 1]])),
        ("covariance", lambda: iccl.linear_tasks(EYE, covariance=np.eye(3))),
        ("covariance", lambda: iccl.linear_tasks(EYE, covariance=[EYE, EYE, EYE])),
        ("weights", lambda: iccl.linear_tasks([[np.nan]])),
        ("weights", lambda: iccl.linear_tasks([1, 2])),
        ("weights", lambda: iccl.linear_tasks([[1], [1, 2]])),
        ("noise_std", lambda: iccl.linear_tasks(EYE, noise_std=[1, 2, 3])),
        ("order", lambda: iccl.linear_tasks(EYE)[[0, 2]]),
        ("num_examples", lambda: errors(-1)),
        ("num_examples", lambda: errors(np.nan)),
        ("num_examples", lambda: errors([1, 2, 3])),
        ("train_length", lambda: errors(train_length=0)),
        ("decay", lambda: errors(decay=0)),
        ("decay", lambda: errors(decay=1.01)),
        ("train_covariance", lambda: errors(train_covariance=np.eye(3))),
        ("degrees", lambda: weights("equiangular", degrees=120)),
        ("dims", lambda: weights("equiangular", dims=3)),
        ("geometry", lambda: weights("spiral")),
        (
            "seed",
            lambda: iccl.evaluate(
                {"a": iccl.averaging()}, iccl.linear_tasks(EYE), 1, seed=2**32 + 1
            ),
        ),
        ("num_examples", lambda: iccl.sequence_layout(2, 1.5)),
        ("past_queries", lambda: iccl.sequence_layout(2, 1, past_queries="kept")),
        ("shape of ys", lambda: iccl.evaluate({"a": lambda xs, ys: xs}, iccl.linear_tasks(EYE), 1)),
        ("rows", lambda: iccl.fit_tasks([EYE], [[1, 2]])),
        ("penalty", lambda: iccl.ridge(-1)),
        ("iccl:linear", lambda: iccl.load_model("iccl:missing")),
    ],
)
def test_the_message_names_the_cause(name, call):
    with pytest.raises(ValueError, match=name) as raised:
        call()
    assert isinstance(raised.value, iccl.InputError)


def test_moment_tasks_quotes_the_value_that_was_given():
    with pytest.raises(
        iccl.InputError, match=r"label_power of task 0 is 1\.5, but must be at least 4"
    ):
        iccl.moment_tasks([[2.0]], [[[1.0]]], 1.5)
