"""The `iccl` command.

A subcommand's module is imported only when it is chosen, so that help is quick.
"""

import atexit
import errno
import gc
import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Sequence

import platformdirs

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.commands.flags import Parser, run_with_flags

COMMANDS = {
    "reproduce": "Run the papers' experiments, and write a page that says which claims hold.",
    "train": "Train a network to learn in context, or resume a run.",
    "evaluate": "Measure trained models on task sequences or on your table, and write a page.",
    "sweep": "Map the errors over orders, angles, examples and more, or resume a sweep.",
    "plan": "Find the best order of your tasks, and what else would help.",
    "llm": "Measure a language model's transfer and forgetting on text tasks.",
    "prompt": "Find the best prompt for your text tasks within a budget of tokens.",
    "doctor": "Check this machine's devices against float64, and print their throughput.",
}
# These commands run many small programs a few times each, so compiling them quickly saves more than
# it costs.
QUICK_COMPILATION = "--xla_backend_optimization_level=1"
_COMPILED_QUICKLY = ("reproduce", "evaluate", "plan")
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_OUT_OF_MEMORY = re.compile(
    "RESOURCE_EXHAUSTED|out of memory|can('t|not) allocate memory", re.IGNORECASE
)


def _shortage(error: Exception) -> str | None:
    """Returns a message if memory or disk ran out.

    JAX and PyTorch say so only in the text of their errors.
    """
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error}). Free some space, and run the command again."
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    is_from_library = isinstance(
        error, RuntimeError | ValueError | OSError
    ) and _OUT_OF_MEMORY.search(cause)
    if isinstance(error, MemoryError) or is_from_library:
        remedy = (
            "Lower --batch_size, --points, --num_probes or --chunk_size, or choose a smaller model."
        )
        return f"Memory ran out ({cause or type(error).__name__:.200}). {remedy}"
    return None


def run(command: Callable[[], int | None]) -> int:
    """Runs a command and returns its exit status.

    A user's mistake gets one message; a bug keeps its traceback.
    """
    # Read when JAX is imported. Compiled programs are kept for the next run, unless the user has
    # chosen otherwise.
    os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(platformdirs.user_cache_path("iccl_jax") / "compiled")
    )
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # JAX and Matplotlib make millions of objects that last, and at Python's default rate each is
    # visited many times.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Visiting them all once more would delay the exit by seconds.
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            return command() or 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    except Exception as error:
        if (message := _shortage(error)) is None:
            raise
        print(f"error: {message} What was saved before is intact.", file=sys.stderr)
        return 2


def command_parser(name: str) -> Parser:
    module = importlib.import_module(f"iccl_jax._src.commands.{name}")
    parser = Parser(
        prog=f"iccl {name}",
        usage="%(prog)s [flags]",
        description=COMMANDS[name],
        epilog=f"example:\n  {module.EXAMPLE}",
    )
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)
    return parser


def _dispatch(arguments: Sequence[str]) -> int | None:
    listing = "\n".join(f"  {name:<10} {summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        prog="iccl",
        description="In-context continual learning, in JAX.",
        epilog=f"commands:\n{listing}",
    )
    parser.add_argument(
        "command", choices=list(COMMANDS), help="`iccl COMMAND --help` lists its flags."
    )
    name = parser.parse_args(arguments[:1]).command
    if name in _COMPILED_QUICKLY:
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION)
    return run_with_flags(command_parser(name), arguments[1:])


def main(arguments: Sequence[str] | None = None) -> int:
    return run(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


def study_main(name: str) -> int:
    """The `main` of a binary in `experiments/`."""
    return run(
        lambda: importlib.import_module("iccl_jax._src.commands.reproduce").run_study(
            name, sys.argv[1:]
        )
    )
