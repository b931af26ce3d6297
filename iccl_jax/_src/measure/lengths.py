"""Which numbers of examples fit a model, and prompts padded to few lengths."""

import dataclasses
import math
from collections.abc import Sequence

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.learners.interface import Model
from iccl_jax._src.tasks.prompts import Layout, most_examples, sequence_layout, sequence_points
from iccl_jax._src.tasks.spec import MAX_POINTS

ROUND_POINTS = 128


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The limits that some models set on M, for prompts of `num_tasks` tasks in one
    kind of layout.
    """

    num_tasks: int
    models: Sequence[Model]
    past_queries: str

    @property
    def usable_points(self) -> int:
        return min((model.usable_points for model in self.models), default=MAX_POINTS)

    @property
    def trained_points(self) -> int:
        return min((model.trained_points for model in self.models), default=MAX_POINTS)

    def points(self, examples: int) -> int:
        return sequence_points(self.num_tasks, examples, self.past_queries)

    @property
    def most_examples(self) -> int:
        return most_examples(self.num_tasks, self.usable_points, self.past_queries)

    @property
    def most_trained_examples(self) -> int:
        return most_examples(self.num_tasks, self.trained_points, self.past_queries)

    def fitting(self, grid: Sequence[int]) -> list[int]:
        kept = [count for count in grid if count <= self.most_examples]
        if not kept:
            raise InputError(
                f"{self.num_tasks} tasks of {min(grid)} examples need {self.points(min(grid))} "
                f"points, but the model takes {self.usable_points}. Lower `num_tasks` or "
                "`examples`, or train with more `points`."
            )
        return kept

    def notes(self, grid: Sequence[int]) -> list[str]:
        notes = []
        trained = self.trained_points
        if dropped := [str(count) for count in grid if count > self.most_examples]:
            has_room = all(model.max_points > model.usable_points for model in self.models)
            notes.append(
                f"Dropped M = {', '.join(dropped)}: the model takes prompts of at most "
                f"{self.usable_points} points."
                + (" `allow_longer` goes on to its last position." if has_room else "")
            )
        if any(self.most_trained_examples < count <= self.most_examples for count in grid):
            notes.append(
                f"Above M = {self.most_trained_examples} a prompt passes the {trained} points "
                "that the model was trained on. A dashed line marks that in plots against M."
            )
        return notes

    def layout(self, examples: int, *, largest: int) -> Layout:
        """Returns a layout padded to the length at M = `largest`, as each length costs a
        compilation.
        """
        return sequence_layout(self.num_tasks, examples, past_queries=self.past_queries).padded(
            self.points(largest)
        )

    def standard_layout(self, examples: int, *, largest: int) -> Layout:
        """Pads further, to a length that other values of `largest` share.

        A later run then compiles nothing.
        """
        points = math.ceil(self.points(largest) / ROUND_POINTS) * ROUND_POINTS
        layout = sequence_layout(self.num_tasks, examples, past_queries=self.past_queries)
        return layout.padded(min(points, self.usable_points))
