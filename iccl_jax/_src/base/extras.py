"""Libraries that only an extra installs."""

import importlib
from typing import Any

from iccl_jax._src.base.errors import InputError


def optional_module(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        remedy = f'run pip install ".[{extra}]" in the checkout of iccl_jax'
        raise InputError(f"This needs {error.name}, from the {extra} extra: {remedy}.") from error
