"""The predictor that a command's flags choose."""

from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.predictors.kernel import Kernel
from iccl_jax._src.predictors.least_squares import PooledLeastSquares, pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.predictor import Predictor
from iccl_jax._src.storage.kernels import load_kernel

PREDICTOR_HELP = "one_layer (the default), least_squares, or the path of a kernel from `iccl evaluate --calibrate`."
PAST_QUERIES_HELP = "zero, labelled or dropped. Default: zero for one_layer, as in the paper; else labelled."


def choose_predictor(
    choice: str | Predictor | None,
    *,
    train_length: float | None,
    decay: float | None,
    past_queries: str | None,
    dims: int,
) -> Predictor:
    """N defaults to 2 d. Settings that the chosen predictor does not have are refused."""
    if choice is None or choice == "one_layer":
        length = 2 * dims if train_length is None else train_length
        return one_layer(train_length=length, decay=1 if decay is None else decay, past_queries=past_queries or "zero")
    if train_length is not None or decay is not None:
        raise InputError(
            f"--{'decay' if train_length is None else 'train_length'} applies only to --predictor=one_layer."
        )
    if choice == "least_squares":
        return pooled_least_squares(past_queries=past_queries or "labelled")
    if isinstance(choice, str) and not Path(choice).expanduser().exists():
        raise InputError(f"--predictor is {choice!r}, but must be {PREDICTOR_HELP}")
    predictor = load_kernel(choice) if isinstance(choice, str) else choice
    if past_queries not in (None, predictor.past_queries):
        raise InputError(f"The predictor holds for --past_queries={predictor.past_queries}, and no other.")
    return predictor


def described(predictor: Predictor) -> str:
    if isinstance(predictor, Kernel):
        return f"the calibrated kernel of the learner {predictor.fingerprint}"
    if isinstance(predictor, PooledLeastSquares):
        return "least squares on all earlier points"
    length, decay = (float(getattr(predictor, name)) for name in ("train_length", "decay"))
    return f"one layer of masked linear attention (N = {length:g}, {'no decay' if decay == 1 else f'decay {decay:g}'})"
