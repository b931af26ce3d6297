"""A user's file as bytes or as text, within a limit of size."""

import gzip
import zlib
from pathlib import Path

import charset_normalizer

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note


def require_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{path} is too large: the limit is {limit >> 20:,} MB, unpacked. Keep fewer rows."
        )


def require_file(path: Path, limit: int) -> None:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    require_size(path, path.stat().st_size, limit)


def read_bytes(path: Path, limit: int) -> bytes:
    """Returns a file's content, unpacked if its name ends in .gz."""
    require_file(path, limit)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    require_size(path, len(content), limit)
    return content


def read_text(path: Path, limit: int, encoding: str | None, option: str) -> str:
    """Returns a file's text, with `\\n` for every line ending.

    `option` is how the user can name an encoding.
    """
    encodings = [encoding] if encoding else ["utf_8", "utf_16", "cp1252"]
    # A table of numbers looks like noise to the default threshold.
    matches = charset_normalizer.from_bytes(
        read_bytes(path, limit), cp_isolation=encodings, threshold=10
    )
    # Valid UTF-8 is no accident, though a short file may score better as Windows-1252.
    if (
        best := min(
            matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None
        )
    ) is None:
        raise InputError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save it as "
            f"UTF-8, or give {option}."
        )
    if encoding is None and best.could_be_from_charset == ["cp1252"]:
        note(
            f"Reading {path} as Windows-1252. If its letters come out wrong, save it as UTF-8, or "
            f"give {option}."
        )
    return (
        str(best).removeprefix("\ufeff").replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    )
