import numpy as np
import pytest

from iccl_jax._src.planning.search import search_orders


@pytest.mark.parametrize(("count", "exact"), [(5, True), (12, False)])
def test_any_cost_of_orders_can_be_searched(rng, count, exact):
    """By the rearrangement inequality, the largest values belong first."""
    values = rng.normal(size=count)
    found = search_orders(lambda orders: values[orders] @ np.arange(count), count, batch=64)
    assert found.exact == exact
    np.testing.assert_array_equal(
        [found.best, found.worst], [np.argsort(-values), np.argsort(values)]
    )
