"""The files of a sweep's cells.

An uncompressed chunk of Zarr's format 2 is the array's bytes in C order, padded to the chunk's full
shape, in a file named by its indices with dots between them. Writing those directly saves Zarr's
copies, and lets each reach the disk.
"""

import os
from pathlib import Path

import numpy as np


def write(path: Path, values: np.ndarray, shape: tuple[int, ...]) -> None:
    """Returns once the chunk is on the disk.

    A torn file does no harm, as only a later marker vouches for it.
    """
    if values.shape != shape:
        values = np.pad(
            values, [(0, full - size) for full, size in zip(shape, values.shape, strict=True)]
        )
    with path.open("wb") as file:
        file.write(np.ascontiguousarray(values, "<f4").data)
        file.flush()
        os.fsync(file.fileno())
        # Nothing reads it soon, and memory that is used again is much faster than fresh pages.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def is_whole(path: Path, shape: tuple[int, ...]) -> bool:
    return path.is_file() and path.stat().st_size == 4 * np.prod(shape)


def read(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    return np.fromfile(path, "<f4").reshape(shape)
