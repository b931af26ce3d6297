"""A fitted surrogate as one JSON file."""

import dataclasses
import os

import jax
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.predictors.predictor import HeldOutError
from iccl_jax._src.predictors.surrogate import Surrogate
from iccl_jax._src.storage import files

NAME = "surrogate.json"
KIND = "surrogate"


def save_surrogate(surrogate: Surrogate, path: str | os.PathLike) -> None:
    """Writes a surrogate, with a format version and its learner's fingerprint.

    Args:
        surrogate: From `surrogate`.
        path: The file.

    Examples:
        >>> import iccl_jax as iccl
        >>> fitted = iccl.surrogate(iccl.averaging(), dims=2, max_tasks=2, max_points=12)
        >>> iccl.save_surrogate(fitted, "surrogate.json")
        >>> iccl.load_surrogate("surrogate.json").misses == fitted.misses
        True
    """
    layers = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), surrogate.layers)
    content = dataclasses.asdict(surrogate) | {"layers": jax.tree.map(np.ndarray.tolist, layers)}
    header = {"kind": KIND, "format_version": files.FORMAT_VERSION, "checksum": digest(layers)}
    files.write_json(files.local_path(path), header | content)


def load_surrogate(path: str | os.PathLike) -> Surrogate:
    """Reads a file of `save_surrogate`, or the surrogate in a folder of
    `iccl evaluate --surrogate`.

    Args:
        path: The file.
    """
    path = files.local_path(path)
    content = files.read_json(path / NAME if path.is_dir() else path)
    if not isinstance(content, dict) or content.pop("kind", None) != KIND:
        raise InputError(f"{path} is not a surrogate. `iccl evaluate --surrogate` writes one.")
    files.require_known_version(path, content.pop("format_version", None))
    try:
        layers = tuple(
            tuple(np.array(part, np.float32) for part in layer) for layer in content["layers"]
        )
        if digest(layers) != content.pop("checksum"):
            raise ValueError("its weights have changed since it was saved")
        for name in ("dims", "max_tasks", "max_points", "noise_std", "norm", "cue_dims"):
            checks.non_negative(name, content[name])
        misses = tuple(HeldOutError(**miss) for miss in content["misses"])
        content.update(layers=layers, norms=tuple(content["norms"]), misses=misses)
        return Surrogate(**content)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The surrogate {path} is damaged: {error!r}. Fit it again.") from error
