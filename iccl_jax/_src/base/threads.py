"""Work side by side.

JAX releases Python's lock while it compiles or computes, so one thread can do each.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Generator, Hashable, Mapping
from concurrent import futures
from typing import Generic, TypeVar

_Name = TypeVar("_Name", bound=Hashable)
_Result = TypeVar("_Result")

# Only the main thread hears a Ctrl-C. It tells the others through this.
_stop: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("stop")
_MOST_THREADS = 4


def stop_if_asked() -> None:
    """Ends a long loop that runs under `side_by_side`, once nobody waits for its result."""
    if (event := _stop.get(None)) and event.is_set():
        raise futures.CancelledError


def side_by_side(
    work: Mapping[_Name, Callable[[], _Result]],
) -> Generator[tuple[_Name, _Result], None, None]:
    """Starts the functions in their order, and yields each name with its result as soon as that is
    ready.
    """
    stop = threading.Event()
    # More threads than cores would finish no sooner, and would delay the first result.
    threads = min(max(os.cpu_count() or 1, 2), _MOST_THREADS)
    pool = futures.ThreadPoolExecutor(threads, initializer=_stop.set, initargs=(stop,))
    try:
        names = {pool.submit(function): name for name, function in work.items()}
        for future in futures.as_completed(names):
            yield names[future], future.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


class Shared(Generic[_Result]):
    """Results that several threads may want. Each is made once, by the first that asks."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}
        self._results: dict[Hashable, _Result] = {}

    def get(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._results:
                self._results[key] = make()
            return self._results[key]
