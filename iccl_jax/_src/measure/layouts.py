"""Which layout each learner is measured in. No learner's depends on which others are beside it."""

import functools
from collections.abc import Mapping

import xarray as xr

from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.measure.groups import Groups
from iccl_jax._src.tasks.prompts import Layout, past_queries_of, sequence_layout


def layouts_for(
    learners: Mapping[str, object],
    num_tasks: int,
    num_examples: Numeric | Layout,
    past_queries: str | None,
) -> dict[str, Layout]:
    """Returns each learner's layout.

    Learners with the same one get the same object, and so share prompts.
    """
    if isinstance(num_examples, Layout):
        return dict.fromkeys(learners, num_examples)
    layout_with = functools.cache(functools.partial(sequence_layout, num_tasks, num_examples))
    return {
        name: layout_with(past_queries=past_queries_of(one, past_queries))
        for name, one in learners.items()
    }


def with_layouts(
    dataset: xr.Dataset, layouts: Mapping[str, Layout], groups: Groups | None = None
) -> xr.Dataset:
    """Adds the coordinate `past_queries` to the dimension `learner`.

    A group has the layout of its runs.
    """
    runs = [(groups or {}).get(name, [name])[0] for name in dataset.learner.values]
    return dataset.assign_coords(
        past_queries=("learner", [layouts[run].past_queries for run in runs])
    )
