"""A calibrated kernel as one JSON file."""

import dataclasses
import os

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.predictors.kernel import ARRAYS, Kernel
from iccl_jax._src.predictors.predictor import HeldOutError
from iccl_jax._src.storage import files

NAME = "kernel.json"


def save_kernel(kernel: Kernel, path: str | os.PathLike) -> None:
    """Writes a kernel, with a format version and its learner's fingerprint.

    Args:
        kernel: From `calibrate`.
        path: The file.

    Examples:
        >>> import iccl_jax as iccl
        >>> kernel = iccl.calibrate(iccl.averaging(), dims=2, num_tasks=2, num_examples=5)
        >>> iccl.save_kernel(kernel, "kernel.json")
        >>> iccl.load_kernel("kernel.json").misses == kernel.misses
        True
    """
    content = dataclasses.asdict(kernel) | {
        name: np.asarray(getattr(kernel, name)).tolist() for name in ARRAYS
    }
    files.write_json(
        files.local_path(path),
        {"kind": "kernel", "format_version": files.FORMAT_VERSION, **content},
    )


def load_kernel(path: str | os.PathLike) -> Kernel:
    """Reads a file of `save_kernel`, or the kernel in a folder of `iccl evaluate --calibrate`.

    Args:
        path: The file.
    """
    path = files.local_path(path)
    content = files.read_json(path / NAME if path.is_dir() else path)
    if not isinstance(content, dict) or content.pop("kind", None) != "kernel":
        raise InputError(f"{path} is not a kernel. `iccl evaluate --calibrate` writes one.")
    files.require_known_version(path, content.pop("format_version", None))
    try:
        arrays = {name: np.array(content[name], float) for name in ARRAYS}
        tuples = {"num_examples": tuple(content["num_examples"]), "norms": tuple(content["norms"])}
        content |= (
            arrays | tuples | {"misses": tuple(HeldOutError(**miss) for miss in content["misses"])}
        )
        kernel = Kernel(**content)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The kernel {path} is damaged: {error!r}. Calibrate again.") from error
    count = len(kernel.num_examples)
    pairs = count * (count + 1) // 2
    shapes = [
        (2, count),
        (2, count, count, count),
        (2, count, pairs),
        (2, count, 1 + 2 * pairs, 1 + 2 * pairs),
    ]
    if [array.shape for array in arrays.values()] != shapes or not all(
        np.isfinite(a).all() for a in arrays.values()
    ):
        raise InputError(
            f"The kernel {path} is damaged: its arrays do not fit its {count} tasks. Calibrate "
            "again."
        )
    return kernel
