"""What a setting names as `file.py:name`."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.networks.architecture import NetworkFactory
from iccl_jax._src.tasks.samplers import SamplerFunction

NETWORK_HELP = "For a model that was trained with your own network: file.py:name, as it was then."


def names_python_file(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py")


def load(text: str, setting: str) -> object:
    """Runs the file, and returns what it defines under that name."""
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}, which `{setting}={text}` names.")
    # As when Python runs a script, its neighbours can be imported. They stay so, for imports made
    # in a later call.
    sys.path.insert(0, str(path.resolve().parent))
    defined = runpy.run_path(str(path), run_name=path.stem)
    if name not in defined:
        raise InputError(f"{path} defines no {name}, which `{setting}` names.")
    return defined[name]


def function(given: object, setting: str, arguments: str) -> Callable:
    """Returns a user's function, which may be given as `file.py:name`."""
    found = load(given, setting) if isinstance(given, str) and names_python_file(given) else given
    if not callable(found):
        raise InputError(
            f"`{setting}` must be a function of {arguments}, or file.py:name of one, but got "
            f"{given!r}."
        )
    return found


def sampler(given: object) -> SamplerFunction:
    return function(given, "sampler", "(key, points)")


def network(given: str | NetworkFactory) -> NetworkFactory:
    """Returns a user's network, which may be given as `file.py:name`."""
    found = load(given, "network") if isinstance(given, str) and names_python_file(given) else given
    if not callable(found):
        raise InputError(
            f"network must be a Flax module's class, or file.py:name of one, but got {given!r}."
        )
    return found
