"""The predictor that a command's flags choose."""

from collections.abc import Mapping
from pathlib import Path

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.predictors.delta_layer import delta_layer
from iccl_jax._src.predictors.least_squares import pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.predictor import Predictor, require_predictor, scope_of
from iccl_jax._src.predictors.tunable import tunable_of, with_values
from iccl_jax._src.storage import files, kernels, surrogates, user_code
from iccl_jax._src.tasks.prompts import PAST_QUERIES, most_examples, past_queries_of

_BUILT_IN = ("one_layer", "least_squares", "delta_layer")
PREDICTOR_HELP = (
    "one_layer (the default), least_squares, delta_layer, the path of a surrogate or a kernel "
    "from `iccl evaluate`, or file.py:name for your own."
)
PAST_QUERIES_HELP = (
    "What stands where a past query stood: dropped (nothing), labelled or zero. Default: dropped, "
    "but one_layer keeps the paper's zero."
)
NORMALIZED_HELP = "delta_layer: true (the default) divides each key by its squared length."


def own_predictor(choice: str | Predictor | None) -> Predictor | None:
    """Returns the predictor that a user gives whole: an object, a fitted one's file or a Python
    file. Else None.
    """
    if choice is None or (isinstance(choice, str) and choice in _BUILT_IN):
        return None
    if not isinstance(choice, str):
        return require_predictor(choice)
    if user_code.names_python_file(choice):
        return require_predictor(user_code.load(choice, "predictor"))
    path = Path(choice).expanduser()
    if not path.exists():
        raise InputError(f"`predictor` is {choice!r}, but must be {PREDICTOR_HELP}")
    if path.is_dir():
        is_surrogate = (path / surrogates.NAME).exists() and not (path / kernels.NAME).exists()
    else:
        content = files.read_json(path)
        is_surrogate = isinstance(content, dict) and content.get("kind") == surrogates.KIND
    return surrogates.load_surrogate(path) if is_surrogate else kernels.load_kernel(path)


def choose_predictor(
    choice: str | Predictor | None,
    values: Mapping[str, float | None],
    *,
    past_queries: str | None,
    dims: int,
    normalized: bool | None = None,
    train_covariance: Numeric | None = None,
) -> Predictor:
    """`choice` is a built-in name, or from `own_predictor`.

    `values` has the tunable flags, None where not given.

    N defaults to 2 d, and the rate to 1. Flags that the predictor lacks are refused.
    """
    given = {name: value for name, value in values.items() if value is not None}
    if normalized is not None and choice != "delta_layer":
        raise InputError("`normalized` applies only to `predictor=delta_layer`.")
    if normalized is False and "rate" not in given:
        raise InputError(
            "Plain keys need `rate`. For standard inputs, the rule diverges above 2 / (d + 2)."
        )
    layout = past_queries or "dropped"
    decay = given.get("decay", 1)
    predictor: Predictor
    if choice is None or choice == "one_layer":
        length = given.get("train_length", 2 * dims)
        layout = past_queries or "zero"
        predictor = one_layer(
            train_length=length, decay=decay, past_queries=layout, train_covariance=train_covariance
        )
    elif choice == "delta_layer":
        predictor = delta_layer(
            given.get("rate", 1),
            decay=decay,
            normalized=normalized is not False,
            past_queries=layout,
        )
    else:
        predictor = pooled_least_squares(past_queries=layout) if isinstance(choice, str) else choice
    own_layout = checks.one_of(
        "The predictor's past_queries", past_queries_of(predictor), PAST_QUERIES
    )
    if past_queries not in (None, own_layout):
        raise InputError(f"The predictor holds for `past_queries={own_layout}`, and no other.")
    tunable = tunable_of(predictor)
    for name in given.keys() - tunable.keys():
        has = f"It has {', '.join(tunable)}" if tunable else "It has none"
        raise InputError(f"`{name}` is no numeric field of this `predictor`. {has}.")
    return (
        predictor if choice is None or isinstance(choice, str) else with_values(predictor, **given)
    )


def usual_examples(predictor: Predictor, num_tasks: int) -> int:
    """Returns 20, or the most examples a task that fit the predictor's longest prompt."""
    if (points := scope_of(predictor).most_points) is None:
        return 20
    return max(0, min(20, most_examples(num_tasks, points, past_queries_of(predictor))))
