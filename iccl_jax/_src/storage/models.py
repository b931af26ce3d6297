"""Opening models: shipped ones, our own run folders, and those of Garg et al."""

import dataclasses
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import cattrs
import jax
import jax.numpy as jnp

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.learners.external import ExternalLearner, external_learner
from iccl_jax._src.learners.gpt2 import GPT2
from iccl_jax._src.networks.gpt2 import Architecture, abstract_params
from iccl_jax._src.storage import checkpoints, files, garg
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.prompts import MAX_POINTS

SHIPPED_PREFIX = "iccl:"
_SHIPPED = Path(__file__).parents[2] / "models"


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model with what its folder says of its training."""

    name: str
    folder: Path
    model: Any
    step: int
    settings: dict[str, Any]

    @property
    def description(self) -> str:
        if not isinstance(self.model, GPT2):
            return "a user's function, which figures label as GPT-2"
        shape = self.model.architecture
        return (
            f"a GPT-2 of {shape.layers} layers and width {shape.width}, trained on {self.model.trained_points} points"
        )

    @property
    def train_length(self) -> int:
        """N, the examples in its longest training prompt, or 2 d where that is not known."""
        return max(1, self.model.trained_points - 1) if self.model.trained_points < MAX_POINTS else 2 * self.model.dims

    @property
    def distribution(self) -> TaskDistribution:
        names = (field.name for field in dataclasses.fields(TaskDistribution))
        values = {name: self.settings[name] for name in names if name in self.settings}
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return TaskDistribution(**values)


def model_folder(name_or_path: str | os.PathLike) -> Path:
    name = os.fspath(name_or_path)
    if name.startswith(SHIPPED_PREFIX):
        shipped = {
            SHIPPED_PREFIX + path.parent.name: path.parent for path in sorted(_SHIPPED.glob(f"*/{files.MANIFEST}"))
        }
        return shipped[checks.one_of("A shipped model's name", name, shipped)]
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise InputError(
            f"There is no model folder {name}. Give the --out of `iccl train`, or a name such as iccl:linear."
        )
    return folder


def choose_step(folder: Path, step: int | None, available: list[int]) -> int:
    if not available:
        raise InputError(f"{folder} holds no checkpoint yet. Let its training run longer.")
    if step is not None and step not in available:
        raise InputError(f"{folder} has no checkpoint of step {step!r}. It has steps {', '.join(map(str, available))}.")
    return max(available) if step is None else int(step)


def _open_own(folder: Path, step: int | None) -> tuple[GPT2, int, dict[str, Any]]:
    settings = files.read_manifest(folder, "train")["settings"]
    try:
        shape = cattrs.structure(settings, Architecture)
    except cattrs.BaseValidationError as error:
        raise InputError(f"{folder / files.MANIFEST} is damaged: {cattrs.transform_error(error)[0]}.") from error
    step = choose_step(folder, step, checkpoints.saved_steps(folder))
    trees, trained_points = checkpoints.load(checkpoints.Checkpoint(folder, step), {"params": abstract_params(shape)})
    return GPT2(trees["params"], shape, trained_points), step, settings


def _open_function(name: str, path: Path, attribute: str, dims: int | None) -> StoredModel:
    if not path.is_file():
        raise InputError(f"There is no file {path}, which --model={name} names.")
    # As when Python runs a script, its neighbours can be imported. They stay so, for imports made in a later call.
    sys.path.insert(0, str(path.resolve().parent))
    function = runpy.run_path(str(path), run_name=path.stem).get(attribute)
    if not callable(function):
        raise InputError(f"{path} defines no function {attribute}.")
    learner = function if isinstance(function, ExternalLearner | GPT2) else external_learner(function)
    if learner.dims is None:
        learner = dataclasses.replace(learner, dims=20 if dims is None else checks.whole_number("dims", dims))
    return StoredModel(name, path.parent, learner, 0, {"dims": learner.dims, "noise_std": 0.0, "function": name})


def open_model(name: str | os.PathLike, *, allow_longer: bool = False, dims: int | None = None) -> StoredModel:
    """Opens what a command's `--model` names, which may also be `file.py:function`. `dims` is the d that is wanted."""
    file, _, attribute = os.fspath(name).rpartition(":")
    if file.endswith(".py"):
        stored = _open_function(os.fspath(name), Path(file).expanduser(), attribute, dims)
    else:
        stored = _open_folder(name, allow_longer, None)
    if dims not in (None, stored.model.dims):
        raise InputError(f"The model {name} has d={stored.model.dims}, but d={dims} was asked for.")
    return stored


def _open_folder(name_or_path: str | os.PathLike, allow_longer: bool, step: int | None) -> StoredModel:
    folder = model_folder(name_or_path)
    if (folder / files.MANIFEST).exists():
        model, step, settings = _open_own(folder, step)
    elif (folder / garg.CONFIG).exists():
        available = garg.weight_files(folder)
        step = choose_step(folder, step, sorted(available))
        model, settings = garg.load(folder, available[step], step)
    else:
        raise InputError(f"{folder} is not a model: it has neither {files.MANIFEST} nor Garg et al.'s {garg.CONFIG}.")
    model = dataclasses.replace(model, params=jax.tree.map(jnp.asarray, model.params), allow_longer=bool(allow_longer))
    return StoredModel(os.fspath(name_or_path), folder, model, step, settings)


def load_model(name_or_path: str | os.PathLike, *, allow_longer: bool = False, step: int | None = None) -> GPT2:
    """Returns a trained GPT-2 as a learner.

    Args:
        name_or_path: A shipped model such as `iccl:linear`, the folder of an `iccl train` run, or a run folder of
            Garg et al. (2022), which needs the `torch` extra.
        allow_longer: Accept prompts past `trained_points`, up to `max_points`.
        step: Which checkpoint to open. The latest by default.

    Examples:
        >>> model = load_model("iccl:linear")
        >>> model.dims, model.trained_points
        (20, 128)
    """
    return _open_folder(name_or_path, allow_longer, step).model
