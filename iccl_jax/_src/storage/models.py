"""Opening models: shipped ones, our own run folders, and those of Garg et al."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import from_json
from iccl_jax._src.learners.external import ExternalLearner, external_learner
from iccl_jax._src.learners.gpt2 import GPT2
from iccl_jax._src.learners.interface import Model
from iccl_jax._src.networks.gpt2 import Architecture, abstract_params
from iccl_jax._src.storage import checkpoints, files, garg, user_code
from iccl_jax._src.tasks.distribution import TaskDistribution, standard_distribution
from iccl_jax._src.tasks.prompts import MAX_POINTS

SHIPPED_PREFIX = "iccl:"
_SHIPPED = Path(__file__).parents[2] / "models"


_USUAL_DIMS = 20


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model with what its folder says of its training. For a user's function, `settings` is None."""

    name: str
    model: Model
    dims: int
    step: int
    settings: dict[str, Any] | None

    @property
    def is_function(self) -> bool:
        """Whether it is a user's own code, which may not bear being called from several threads."""
        return self.settings is None

    @property
    def train_length(self) -> int:
        """N, the examples in its longest training prompt, or 2 d where that is not known."""
        return max(1, self.model.trained_points - 1) if self.model.trained_points < MAX_POINTS else 2 * self.dims

    @property
    def distribution(self) -> TaskDistribution | None:
        """The tasks that it was trained on, if they are known."""
        return None if self.settings is None else from_json(TaskDistribution, self.settings)

    @property
    def measured_on(self) -> TaskDistribution:
        """The tasks that it was trained on, or else the standard ones."""
        return self.distribution or standard_distribution(self.dims)


def model_folder(name_or_path: str | os.PathLike) -> Path:
    name = os.fspath(name_or_path)
    if name.startswith(SHIPPED_PREFIX):
        shipped = {
            SHIPPED_PREFIX + path.parent.name: path.parent for path in sorted(_SHIPPED.glob(f"*/{files.MANIFEST}"))
        }
        return shipped[checks.one_of("A shipped model's name", name, shipped)]
    folder = files.local_path(name)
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
    manifest = files.read_manifest(folder, "train")
    shape, settings = files.stored_settings(folder, manifest, Architecture), manifest["settings"]
    step = choose_step(folder, step, checkpoints.saved_steps(folder))
    trees, trained_points = checkpoints.load(checkpoints.Checkpoint(folder, step), {"params": abstract_params(shape)})
    return GPT2(trees["params"], shape, trained_points), step, settings


def _open_function(name: str) -> ExternalLearner | GPT2:
    function = user_code.load(name, "--model")
    if not callable(function):
        raise InputError(f"--model={name} is no function (xs, ys) -> predictions.")
    return function if isinstance(function, ExternalLearner | GPT2) else external_learner(function)


def open_models(names: Iterable[str], *, allow_longer: bool = False, dims: int | None = None) -> list[StoredModel]:
    """Opens what a command's `--model` names, each of which may also be `file.py:function`.

    All must have the d that is wanted, `dims`. A function that does not say takes that, or else the other models' d.
    """
    opened: list[tuple[str, GPT2 | ExternalLearner, int, dict[str, Any] | None]] = []
    for name in dict.fromkeys(map(os.fspath, names)):
        if user_code.names_python_file(name):
            opened.append((name, _open_function(name), 0, None))
        else:
            opened.append((name, *_open_folder(name, allow_longer, None)))
    known = {name: model.dims for name, model, *_ in opened if model.dims is not None}
    source = "was asked for" if dims is not None else f"is that of {next(iter(known), None)}"
    if dims is None and not known:
        note(f"No model says what d it takes, so d = {_USUAL_DIMS} is assumed. --dims sets another.")
    dims = next(iter(known.values()), _USUAL_DIMS) if dims is None else checks.whole_number("dims", dims)
    for name, own in known.items():
        if own != dims:
            raise InputError(f"The model {name} has d={own}, but d={dims} {source}. Measure each d apart.")
    return [StoredModel(name, model, dims, step, settings) for name, model, step, settings in opened]


def open_model(name: str, *, allow_longer: bool = False, dims: int | None = None) -> StoredModel:
    return open_models([name], allow_longer=allow_longer, dims=dims)[0]


def _open_folder(
    name_or_path: str | os.PathLike, allow_longer: bool, step: int | None
) -> tuple[GPT2, int, dict[str, Any] | None]:
    folder = model_folder(name_or_path)
    if (folder / files.MANIFEST).exists():
        model, step, settings = _open_own(folder, step)
    elif (folder / garg.CONFIG).exists():
        available = garg.weight_files(folder)
        step = choose_step(folder, step, sorted(available))
        model, settings = garg.load(folder, available[step], step)
    else:
        raise InputError(f"{folder} is not a model: it has neither {files.MANIFEST} nor Garg et al.'s {garg.CONFIG}.")
    model = dataclasses.replace(model, params=jax.device_put(model.params), allow_longer=bool(allow_longer))
    return model, step, settings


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
    model, *_ = _open_folder(name_or_path, allow_longer, step)
    return model
