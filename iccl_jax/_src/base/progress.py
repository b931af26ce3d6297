"""Progress and notes, both on standard error."""

import sys
import threading
from collections.abc import Iterable
from typing import Any

import tqdm


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm.tqdm:
    """Wraps `items` in a bar that shows only on a terminal, and only once the work has lasted a
    second.
    """
    is_hidden = None if threading.current_thread() is threading.main_thread() else True
    return tqdm.tqdm(items, desc=description, disable=is_hidden, leave=False, delay=1, **options)


def note(message: str) -> None:
    tqdm.tqdm.write(message, file=sys.stderr)
