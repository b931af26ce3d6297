"""The time of one training step, ours or PyTorch's.

As a script it takes `jax` or `torch`, a size, d and the points, and prints the seconds.
"""

import dataclasses
import sys

from timing import median_seconds

import iccl_jax as iccl
from iccl_jax._src.training.cohort import Cohort, fresh_state
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.resolving import resolve


def step_seconds(run: ResolvedRun, points: int, *, in_a_row: int) -> float:
    """Times steps on prompts of `points`, sampling and the optimiser included."""
    # A run that has a parent has no curriculum, so every step is of this length.
    run = dataclasses.replace(run, points=points, margin=0, init_from="any")
    state = fresh_state(run, make_recipe(run).initial_params(0, run.architecture))
    cohort = Cohort([run], [state], is_dealt_out=False)
    return median_seconds(lambda: cohort.advance(0, in_a_row)) / in_a_row


def torch_step_seconds(run: ResolvedRun, *, in_a_row: int) -> float:
    """Times the same step in PyTorch, on a GPU if it has one."""
    import torch
    import torch_gpt2

    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    shape = run.architecture
    model = torch_gpt2.Regressor(shape.dims, run.points, shape.layers, shape.heads, shape.width)
    step = torch_gpt2.make_step(model, run.recipe, shape.dims, run.points, run.steps)

    def stretch() -> float:
        for _ in range(in_a_row):
            step()
        # Reading a weight waits for the device.
        return model._read_out.bias.item()

    return median_seconds(stretch) / in_a_row


if __name__ == "__main__":
    side, size, dims, points = sys.argv[1:]
    settings = iccl.TrainSettings(
        size=size, dims=int(dims), points=int(points), precision="float32"
    )
    if side == "jax":
        print(step_seconds(resolve(settings), int(points), in_a_row=20))
    else:
        print(torch_step_seconds(resolve(settings), in_a_row=20))
