"""All that is to be done on a first GPU, in one command.

It checks the device, runs the tests, times a step beside PyTorch, trains the standard model of
Garg et al. (2022), and draws Figures 4 and 5 of Li et al. (2026) for it. `benchmarks.md` in the
output folder has the figures in the manual's form. Each part is a process of its own, as JAX and
PyTorch would otherwise compete for the card's memory.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from timing import whole_process

from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.storage import files

CHECKOUT = Path(__file__).resolve().parents[1]
ICCL = ("-m", "iccl_jax")
# Their released model's MSE/d after 40 examples at d = 20, and the time that we allow ourselves.
THEIR_ERROR = 0.0006
MOST_SECONDS = 600


class Size(NamedTuple):
    name: str
    dims: int
    examples: int
    points: int
    steps: int
    prompts: int


STANDARD = Size("standard", dims=20, examples=40, points=106, steps=30_000, prompts=4096)
TINY = Size("tiny", dims=2, examples=4, points=12, steps=10, prompts=32)


def device_name() -> str:
    """Stops unless the device computes rightly."""
    return ", ".join(json.loads(whole_process(*ICCL, "doctor", "--json").output)["devices"])


def tests_row() -> str:
    # The workers share one card.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    status = subprocess.run(["make", "test"], cwd=CHECKOUT, env=environment).returncode
    return f"| `make test` | {'failed' if status else 'passed'} | | |"


def step_row(size: Size) -> str:
    shape = (size.name, size.dims, size.examples + 1)
    script = CHECKOUT / "benchmarks" / "steps.py"
    ours, theirs = (float(whole_process(script, side, *shape).output) for side in ("jax", "torch"))
    return (
        f"| One float32 step, `{size.name}`, d = {size.dims}, {size.examples + 1} points | "
        f"{1e3 * ours:.1f} ms | PyTorch: {1e3 * theirs:.1f} ms | {theirs / ours:.1f} times faster |"
    )


def training_rows(size: Size, out: Path) -> list[str]:
    run = out / "model"
    shape = (f"--size={size.name}", f"--dims={size.dims}", f"--points={size.points}")
    seconds = whole_process(*ICCL, "train", f"--out={run}", *shape, f"--steps={size.steps}").seconds
    measuring = (f"--model={run}", f"--num_prompts={size.prompts}")
    whole_process(*ICCL, "evaluate", f"--out={out / 'errors'}", *measuring, "--only=single_task")
    errors = xr.load_dataset(out / "errors" / "single_task.nc").isel(learner=0)
    errors = errors.sel(examples=size.examples)
    error, half_width = np.array([errors.error, ci95(errors, "error")]) / size.dims
    whole_process(*ICCL, "reproduce", f"--out={out / 'figure_5'}", *measuring, "--only=forgetting")
    return [
        f"| Training for {size.steps:,} steps, whole process | {seconds:.0f} s | | "
        f"{'within' if seconds <= MOST_SECONDS else 'over'} {MOST_SECONDS} s |",
        f"| MSE/d after {size.examples} examples | {error:.4f} ± {half_width:.4f} | "
        f"Garg et al.: {THEIR_ERROR} | {'reached' if error <= THEIR_ERROR else 'not reached'} |",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="A new folder.")
    parser.add_argument("--steps", type=int, help=f"Default: {STANDARD.steps:,}.")
    parser.add_argument("--tiny", action="store_true", help="A trial, without the tests.")
    flags = parser.parse_args()
    if flags.out.exists():
        parser.error(f"{flags.out} exists, and a resumed run would be timed too short.")
    size = TINY if flags.tiny else STANDARD
    size = size._replace(steps=flags.steps or size.steps)
    header = [f"| On {device_name()} | Ours | Peer | Result |", "|---|--:|--:|---|"]
    tested = [] if flags.tiny else [tests_row()]
    table = "\n".join([*header, *tested, step_row(size), *training_rows(size, flags.out.resolve())])
    files.write_text(flags.out / "benchmarks.md", table + "\n")
    print(table)
    print(f"\nFigure 4 is {flags.out}/model/training.png, and Figure 5 is in {flags.out}/figure_5.")


if __name__ == "__main__":
    main()
