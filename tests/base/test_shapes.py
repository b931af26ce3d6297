import jaxtyping
import numpy as np
import pytest

from iccl_jax._src.learners.interface import predict_probes


def test_the_tests_enforce_the_annotated_shapes():
    xs = np.ones((2, 3, 1))
    one_label_short = np.ones((2, 2))
    with pytest.raises(jaxtyping.TypeCheckError):
        predict_probes(lambda xs, ys: ys, xs, one_label_short, np.array([1]), np.ones((2, 1, 1, 1)))
