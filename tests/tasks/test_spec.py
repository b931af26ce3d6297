import pytest

import iccl_jax as iccl
from iccl_jax._src.learners.interface import spec_of
from iccl_jax._src.tasks.labels import Class, Number, Vector
from iccl_jax._src.tasks.spec import Spec, require_fit

OFFERED = Spec(dims=5, cue_dims=2, label=Number(), max_points=20)


def test_tasks_learners_and_models_speak_of_one_form():
    tasks = iccl.with_cues(iccl.class_tasks("mixture", num_tasks=2, dims=3, classes=4))
    assert tasks.spec == Spec(dims=3, cue_dims=2, label=Class(4))
    assert spec_of(iccl.ignoring_cues(iccl.nearest_mean(4), 2)) == Spec(cue_dims=2, label=Class(4))
    assert spec_of(iccl.load_model("iccl:cued-d5")) == Spec(
        dims=5, cue_dims=4, label=Number(), max_points=52
    )
    assert spec_of(lambda xs, ys: ys) == Spec()


@pytest.mark.parametrize(
    ("taken", "cause"),
    [
        (
            Spec(label=Vector(3)),
            "a vector of 3 numbers at each point, but these tasks need one number",
        ),
        (Spec(cue_dims=3), "cues of 3"),
        (Spec(dims=5), "5 dimensions, but these have 7. See ignoring_cues"),
        (Spec(max_points=19), "up to 20 points"),
    ],
)
def test_what_does_not_fit_is_named(taken, cause):
    require_fit("mine", OFFERED, OFFERED)
    with pytest.raises(iccl.InputError, match=cause):
        require_fit("mine", taken, OFFERED)
