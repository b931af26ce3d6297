"""The predictor that a command's flags choose."""

from pathlib import Path

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.predictors.least_squares import pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.predictor import Predictor, require_predictor
from iccl_jax._src.storage import user_code
from iccl_jax._src.storage.kernels import load_kernel
from iccl_jax._src.tasks.prompts import PAST_QUERIES

PREDICTOR_HELP = (
    "one_layer (the default), least_squares, the path of a kernel from `iccl evaluate --calibrate`,"
    " or file.py:name for your own."
)
PAST_QUERIES_HELP = "zero, labelled or dropped. Default: zero for one_layer, as in the paper; else labelled."


def own_predictor(choice: str | Predictor | None) -> Predictor | None:
    """Returns the predictor that a user gives whole: an object, a kernel's file or a Python file. Else None."""
    if choice is None or (isinstance(choice, str) and choice in ("one_layer", "least_squares")):
        return None
    if not isinstance(choice, str):
        return require_predictor(choice)
    if user_code.names_python_file(choice):
        return require_predictor(user_code.load(choice, "--predictor"))
    if not Path(choice).expanduser().exists():
        raise InputError(f"--predictor is {choice!r}, but must be {PREDICTOR_HELP}")
    return load_kernel(choice)


def choose_predictor(
    choice: str | Predictor | None,
    *,
    train_length: float | None,
    decay: float | None,
    past_queries: str | None,
    dims: int,
) -> Predictor:
    """`choice` is a built-in name, or from `own_predictor`. N defaults to 2 d. Settings that it lacks are refused."""
    if choice is None or choice == "one_layer":
        length = 2 * dims if train_length is None else train_length
        return one_layer(train_length=length, decay=1 if decay is None else decay, past_queries=past_queries or "zero")
    predictor = pooled_least_squares(past_queries=past_queries or "labelled") if isinstance(choice, str) else choice
    own_layout = checks.one_of("The predictor's past_queries", getattr(predictor, "past_queries", None), PAST_QUERIES)
    if past_queries not in (None, own_layout):
        raise InputError(f"The predictor holds for --past_queries={own_layout}, and no other.")
    given = {name: value for name, value in (("train_length", train_length), ("decay", decay)) if value is not None}
    if lacking := given.keys() - predictor.tunable.keys():
        raise InputError(f"--{max(lacking)} applies only to --predictor=one_layer, or to your own that can tune it.")
    return predictor.with_values(**given)
