"""Atomic writes, and folders that one writer owns."""

import contextlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from iccl_jax._src.base.errors import InputError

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


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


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


def require_known_version(path: Path | str, found: Any) -> None:
    if found != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {found}, but this release reads {FORMAT_VERSION}. Upgrade iccl_jax."
        )


def read_manifest(folder: Path, kind: str) -> dict[str, Any]:
    """Returns the manifest of a folder that `iccl <kind>` wrote."""
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or not {"kind", "format_version", "settings"} <= manifest.keys():
        raise InputError(f"{folder / MANIFEST} was not written by iccl. Choose another folder.")
    if manifest["kind"] != kind:
        raise InputError(
            f"{folder} holds the output of `iccl {manifest['kind']}`, not `{kind}`. Choose another folder."
        )
    require_known_version(folder, manifest["format_version"])
    return manifest


def write_manifest(folder: Path, kind: str, settings: Mapping[str, Any], **more: Any) -> None:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES} | {"python": platform.python_version()}
    header = {"kind": kind, "format_version": FORMAT_VERSION, "seed": settings["seed"]}
    write_json(folder / MANIFEST, {**header, "settings": settings, **more, "versions": versions})


def require_same_settings(folder: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuses to continue the work in `folder` under other settings."""
    wanted = json.loads(json.dumps(wanted))
    changes = [
        f"{name} was {stored.get(name)!r:.80} and is now {wanted.get(name)!r:.80}"
        for name in {**stored, **wanted}
        if stored.get(name) != wanted.get(name)
    ]
    if changes:
        raise InputError(
            f"{folder} was begun with other settings: {'; '.join(changes)}. Restore them, or use another --out."
        )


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
            raise InputError(f"{folder} already holds other files, such as {others[0]}. Use a new or empty --out.")
        return None

    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. --out must be a folder.")
    earlier_manifest()
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(f"Another process is writing to {folder}. Wait for it, or use another --out.") from error
    try:
        yield earlier_manifest()
    finally:
        lock.release()
