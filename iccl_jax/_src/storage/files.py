"""Atomic writes, and folders that one writer owns."""

import contextlib
import hashlib
import importlib.metadata
import itertools
import json
import os
import platform
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cattrs
import filelock
import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import Settings, as_json, from_json
from iccl_jax._src.storage.migrations import migrated

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_LOCK = ".iccl.lock"
_LIBRARIES = ("iccl_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "xarray")


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        remedy = "What was saved before is intact; mend the cause and run the command again."
        raise InputError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


def local_path(path: str | os.PathLike) -> Path:
    """Returns a user's path.

    An address is refused, which `Path` would turn into a local folder such as `gs:`.
    """
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
        raise InputError(
            f"{path} is an address, but only local paths work. Mount the bucket, for instance "
            "with gcsfuse, and give the mounted folder."
        )
    return Path(path).expanduser()


def flush(path: Path) -> None:
    """Waits until a file, or the list of a folder's files, is on the disk.

    Windows cannot do the second.
    """
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which replaces `path` only once the block has succeeded."""
    scratch = path.with_name(f".{path.stem}.partial{path.suffix}")
    with writing_to(path):
        try:
            yield scratch
            flush(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def free_name(folder: Path, pattern: str) -> Path:
    """Returns `pattern` in `folder`, filled in with the first number that no file has."""
    names = (folder / pattern.format(number) for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def set_aside(path: Path, pattern: str) -> Path:
    """Renames a file or a folder to a free name, so that nothing is lost."""
    with writing_to(path):
        return path.rename(free_name(path.parent, pattern))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Returns the arrays of one of our `.npz` files, or None if it is missing or fails its own
    checksums.
    """
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        return None


def require_known_version(path: Path | str, found: Any) -> None:
    if found != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {found}, but this release reads {FORMAT_VERSION}. Upgrade "
            "iccl_jax."
        )


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """Returns the manifest of a folder that `iccl <kind>` wrote."""
    manifest = read_json(folder / MANIFEST)
    if (
        not isinstance(manifest, dict)
        or not {"kind", "format_version", "settings"} <= manifest.keys()
    ):
        raise InputError(f"{folder / MANIFEST} was not written by iccl. Choose another folder.")
    if manifest["kind"] != kind:
        raise InputError(
            f"{folder} holds the output of `iccl {manifest['kind']}`, not `{kind}`. Choose "
            "another folder."
        )
    require_known_version(folder, manifest["format_version"])
    return migrated(manifest)


def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _LIBRARIES} | {
        "python": platform.python_version()
    }


def package_version() -> dict[str, str]:
    """Among a page's inputs, it keeps one version's parts from standing beside another's."""
    return {"The version of iccl_jax": importlib.metadata.version("iccl_jax")}


def write_manifest(folder: Path, kind: str, settings: Mapping[str, Any], **more: Any) -> None:
    header = {"kind": kind, "format_version": FORMAT_VERSION, "seed": settings["seed"]}
    write_json(folder / MANIFEST, {**header, "settings": settings, **more, "versions": versions()})


def stored_settings(
    folder: Path, manifest: Mapping[str, Any], settings_class: type[Settings]
) -> Settings:
    """Reads a manifest into its class, so that a setting that is newer than the run has its
    default.
    """
    try:
        return from_json(settings_class, manifest["settings"])
    except (cattrs.BaseValidationError, TypeError) as error:
        raise InputError(
            f"{folder / MANIFEST} is damaged: {cattrs.transform_error(error)[0]}."
        ) from error


def changed_settings(folder: Path, manifest: Mapping[str, Any], wanted: object) -> dict[str, str]:
    """Returns each setting in which the work in `folder` differs from `wanted`, with that
    difference in words.
    """
    then = as_json(stored_settings(folder, manifest, type(wanted)))
    now = as_json(from_json(type(wanted), as_json(wanted)))
    if unknown := manifest["settings"].keys() - now.keys():
        raise InputError(
            f"{folder} has the setting {min(unknown)}, which this release lacks. Upgrade iccl_jax."
        )
    return {
        name: f"{name} was {then[name]!r:.80} and is now {now[name]!r:.80}"
        for name in now
        if then[name] != now[name]
    }


@contextlib.contextmanager
def owned_folder(folder: Path, kind: str) -> Iterator[dict[str, Any] | None]:
    """Locks an output folder, and yields its manifest if an earlier `iccl <kind>` left one.

    A folder that holds files but no such manifest is somebody else's, and is refused untouched.
    """

    def earlier_manifest() -> dict[str, Any] | None:
        if (folder / MANIFEST).exists():
            return read_manifest(folder, kind)
        others = sorted(path.name for path in folder.glob("*") if not path.name.startswith("."))
        if others:
            raise InputError(
                f"{folder} already holds other files, such as {others[0]}. Use a new or empty "
                "`out`."
            )
        return None

    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. `out` must be a folder.")
    earlier_manifest()
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is writing to {folder}. Wait for it, or use another `out`."
            ) from error
    try:
        yield earlier_manifest()
    finally:
        lock.release()
