"""Opening models: shipped ones, our own run folders, and those of Garg et al."""

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import from_json
from iccl_jax._src.learners.external import ExternalLearner, external_learner
from iccl_jax._src.learners.interface import Model
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.networks import custom
from iccl_jax._src.networks.architecture import Architecture, NetworkFactory
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.networks.stack import BLOCKS
from iccl_jax._src.storage import checkpoints, files, garg, grids, user_code
from iccl_jax._src.storage.run_folder import RunFolder
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.families import LinearFamily
from iccl_jax._src.tasks.spec import MAX_POINTS

SHIPPED_PREFIX = "iccl:"
_SHIPPED = Path(__file__).parents[2] / "models"


_USUAL_DIMS = 20


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model with what its folder says of its training.

    For a user's function, `settings` is None.
    """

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
    def trained(self) -> TrainedModel:
        """The model, where it must be a network with weights."""
        if not isinstance(self.model, TrainedModel):
            raise InputError(f"{self.name} is a function, but this needs a trained network.")
        return self.model

    @property
    def train_length(self) -> int:
        """N, the examples in its longest training prompt, or 2 d where that is not known."""
        return (
            max(1, self.model.trained_points - 1)
            if self.model.trained_points < MAX_POINTS
            else 2 * self.dims
        )

    @property
    def distribution(self) -> TaskDistribution | None:
        """The tasks that it was trained on, if they are known."""
        return None if self.settings is None else from_json(TaskDistribution, self.settings)

    @property
    def measured_on(self) -> TaskDistribution:
        """The tasks that it was trained on, or else the standard ones.

        New tasks stand in for a pool that is lost.
        """
        distribution = self.distribution or TaskDistribution(dims=self.dims)
        return (
            dataclasses.replace(distribution, pool_size=None)
            if self.lost_pool_size
            else distribution
        )

    @property
    def lost_pool_size(self) -> int | None:
        """The size of its pool of training tasks, if the pool's members were not stored."""
        return (self.settings or {}).get("unknown_pool")


def model_folder(name_or_path: str | os.PathLike) -> Path:
    name = os.fspath(name_or_path)
    if name.startswith(SHIPPED_PREFIX):
        shipped = {
            SHIPPED_PREFIX + path.parent.name: path.parent
            for path in sorted(_SHIPPED.glob(f"*/{files.MANIFEST}"))
        }
        return shipped[checks.one_of("A shipped model's name", name, shipped)]
    folder = files.local_path(name)
    if not folder.is_dir():
        raise InputError(
            f"There is no model folder {name}. Give a folder that `iccl train` wrote, or a name "
            "such as iccl:linear."
        )
    return folder


def choose_step(folder: Path, step: int | None, available: list[int]) -> int:
    if not available:
        raise InputError(f"{folder} holds no checkpoint yet. Let its training run longer.")
    if step is not None and step not in available:
        raise InputError(
            f"{folder} has no checkpoint of step {step!r}. It has steps "
            f"{', '.join(map(str, available))}."
        )
    return max(available) if step is None else int(step)


def seed_runs(parent: Path, *, begun_only: bool = True) -> list[Path]:
    """Returns the folders that `--seeds` made in `parent`, in the order of their seeds."""
    runs = [path for path in parent.glob("seed_*") if re.fullmatch(r"seed_\d+", path.name)]
    runs = [path for path in runs if (path / files.MANIFEST).exists() or not begun_only]
    return sorted(runs, key=lambda path: int(path.name.removeprefix("seed_")))


def diverged_at(folder: Path) -> int | None:
    """Returns the step at which a run stopped being finite, if it did."""
    run_folder = RunFolder(folder, "train")
    return run_folder.manifest().get("diverged_at") if run_folder.has_begun else None


def network_record(shape: Architecture) -> dict[str, list[float]]:
    """Returns what a manifest holds of a user's network: no code, but outputs by which to know it
    again.
    """
    if not callable(shape.network):
        return {}
    return {
        "network_outputs": custom.signature(
            shape.network, shape.width, shape.tokens_per_point * shape.positions
        )
    }


def require_same_network(folder: Path, manifest: dict[str, Any], shape: Architecture) -> None:
    for name, now in network_record(shape).items():
        then = np.array(manifest.get(name, np.nan))
        if not np.allclose(now, then, rtol=0, atol=1e-3 * abs(then).max()):
            raise InputError(
                f"{folder} was trained with a network that computes something else than this one. "
                "Give the network as it was then, or train this one in another `out`."
            )


def _open_own(
    folder: Path, step: int | None, network: NetworkFactory | None
) -> tuple[TrainedModel, int, dict[str, Any]]:
    manifest = files.read_manifest(folder, "train")
    shape = files.stored_settings(folder, manifest, Architecture)
    settings = manifest["settings"]
    if not shape.is_custom:
        for kind in shape.kinds:
            checks.one_of(f"The network in {folder / files.MANIFEST}", kind, BLOCKS)
    else:
        if network is None:
            raise InputError(
                f"{folder} was trained with your own network, whose code is not stored. Give it "
                "again: `network=file.py:name`, or load_model(folder, network=YourClass)."
            )
        shape = dataclasses.replace(shape, network=network)
        require_same_network(folder, manifest, shape)
    step = choose_step(folder, step, checkpoints.saved_steps(folder))
    trees, trained_points = checkpoints.load(
        checkpoints.Checkpoint(folder, step), {"params": abstract_params(shape)}
    )
    # A shipped model that was trained without a margin says up to which length it works.
    trained_points = min(trained_points, manifest.get("works_up_to", trained_points))
    return TrainedModel(trees["params"], shape, trained_points), step, settings


def _open_functions(name: str) -> dict[str, ExternalLearner | TrainedModel]:
    """The file may also hold a list of functions, one for each seed.

    They are named `file.py:name[0]` and so on.
    """
    found = user_code.load(name, "model")
    named: dict[str, Any] = {name: found}
    if isinstance(found, list | tuple):
        named = {f"{name}[{n}]": one for n, one in enumerate(found)}
    if not named or not all(map(callable, named.values())):
        raise InputError(
            f"`model={name}` is no function (xs, ys) -> predictions, and no list of them."
        )
    return {
        own: one if isinstance(one, ExternalLearner | TrainedModel) else external_learner(one)
        for own, one in named.items()
    }


def is_complete(run: Path) -> bool:
    """Whether a run has taken all its steps."""
    return RunFolder(run, "train").manifest()["settings"]["steps"] in checkpoints.saved_steps(run)


def grid_runs(name: str) -> list[Path]:
    """Returns every run that has begun, if `name` is a grid's folder."""
    if name.startswith(SHIPPED_PREFIX) or user_code.names_python_file(name):
        return []
    return [run for cell in grids.cell_folders(files.local_path(name)) for run in seed_runs(cell)]


def _each_seed(name: str) -> list[str]:
    if name.startswith(SHIPPED_PREFIX) or user_code.names_python_file(name):
        return [name]
    if runs := grid_runs(name):
        # An unfinished run beside finished ones would pass for a worse setting.
        if not (complete := [str(run) for run in runs if is_complete(run)]):
            raise InputError(
                f"No run of the grid {name} is finished. Run its `iccl train` command again."
            )
        return complete
    return [str(run) for run in seed_runs(files.local_path(name))] or [name]


def open_models(
    names: Iterable[str],
    *,
    allow_longer: bool = False,
    dims: int | None = None,
    network: str | NetworkFactory | None = None,
) -> list[StoredModel]:
    """Opens what a command's `--model` names, each of which may also be `file.py:function`, seeds
    or a grid.

    All must have the d that is wanted, `dims`. A function that does not say takes that, or else the
    other models' d.
    """
    opened: list[tuple[str, TrainedModel | ExternalLearner, int, dict[str, Any] | None]] = []
    own_network = None if network is None else user_code.network(network)
    for name in dict.fromkeys(run for given in names for run in _each_seed(os.fspath(given))):
        if user_code.names_python_file(name):
            opened.extend((own, model, 0, None) for own, model in _open_functions(name).items())
        else:
            opened.append((name, *_open_folder(name, allow_longer, None, own_network)))
    known = {name: model.dims for name, model, *_ in opened if model.dims is not None}
    source = "was asked for" if dims is not None else f"is that of {next(iter(known), None)}"
    if dims is None and not known:
        note(
            f"No model says what d it takes, so d = {_USUAL_DIMS} is assumed. `dims` sets another."
        )
    dims = (
        next(iter(known.values()), _USUAL_DIMS)
        if dims is None
        else checks.whole_number("dims", dims)
    )
    for name, own in known.items():
        if own != dims:
            raise InputError(
                f"The model {name} has d={own}, but d={dims} {source}. Measure each d apart."
            )
    return [
        StoredModel(name, model, dims, step, settings) for name, model, step, settings in opened
    ]


def _one_of_seeds(name: str | os.PathLike, first: str | os.PathLike) -> InputError:
    return InputError(f"{name} holds a model for each seed. Choose one, such as {first}.")


def open_model(
    name: str, *, allow_longer: bool = False, dims: int | None = None, network: str | None = None
) -> StoredModel:
    first, *others = open_models([name], allow_longer=allow_longer, dims=dims, network=network)
    if others:
        raise _one_of_seeds(name, first.name)
    return first


def _open_folder(
    name_or_path: str | os.PathLike,
    allow_longer: bool,
    step: int | None,
    network: NetworkFactory | None,
) -> tuple[TrainedModel, int, dict[str, Any] | None]:
    folder = model_folder(name_or_path)
    if (folder / files.MANIFEST).exists():
        model, step, settings = _open_own(folder, step, network)
    elif (folder / garg.CONFIG).exists():
        available = garg.weight_files(folder)
        step = choose_step(folder, step, sorted(available))
        model, settings = garg.load(folder, available[step], step)
    elif runs := seed_runs(folder) or grid_runs(str(folder)):
        raise _one_of_seeds(folder, runs[0])
    else:
        raise InputError(
            f"{folder} is not a model: it has neither {files.MANIFEST} nor Garg et al.'s "
            f"{garg.CONFIG}."
        )
    model = dataclasses.replace(
        model, params=jax.device_put(model.params), allow_longer=bool(allow_longer)
    )
    return model, step, settings


def open_trained(name: str, *, network: NetworkFactory | None = None) -> StoredModel:
    """Opens one run's folder, or a shipped model."""
    model, step, settings = _open_folder(name, False, None, network)
    return StoredModel(name, model, model.dims, step, settings)


def load_model(
    name_or_path: str | os.PathLike,
    *,
    allow_longer: bool = False,
    step: int | None = None,
    network: NetworkFactory | str | None = None,
) -> TrainedModel:
    """Returns a trained network as a learner.

    Args:
        name_or_path: A shipped model such as `iccl:linear`, the folder of an `iccl train` run, or a
            run folder of Garg et al. (2022), which needs the `torch` extra.
        allow_longer: Accept prompts past `trained_points`, up to `max_points`.
        step: Which checkpoint to open. The latest by default.
        network: Your own network's class, if the model was trained with it. A stored file never
            names code to run.

    Examples:
        >>> model = load_model("iccl:linear")
        >>> model.dims, model.trained_points
        (20, 124)
    """
    model, *_ = _open_folder(
        name_or_path, allow_longer, step, None if network is None else user_code.network(network)
    )
    return model


def task_pool(name_or_path: str | os.PathLike) -> Float[Array, "tasks d"]:
    """Returns the weights of the tasks that a model with a `pool_size` was trained on.

    Args:
        name_or_path: One run's folder, or a folder of seeds, which share their pool.

    Examples:
        >>> import iccl_jax as iccl
        >>> settings = iccl.TrainSettings(dims=2, layers=1, steps=2, recipe="garg", pool_size=8)
        >>> _ = iccl.train("run", settings)
        >>> iccl.task_pool("run").shape
        (8, 2)
    """
    folder = model_folder(name_or_path)
    run = RunFolder(next(iter(seed_runs(folder)), folder), "train")
    distribution = run.settings(TaskDistribution)
    if distribution is None or distribution.pool_size is None:
        raise InputError(
            f"{name_or_path} is no run of `iccl train` with a `pool_size`, so it has no pool to "
            "read."
        )
    family = cast(LinearFamily, distribution.function_family())
    checks.whole_number(
        "The numbers in the pool", distribution.pool_size * distribution.dims, most=2**28
    )
    return jax.vmap(lambda index: family.member(index, distribution.dims))(
        np.arange(distribution.pool_size)
    )
