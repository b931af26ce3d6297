"""From a user's settings to a resolved run. Whatever is wrong with them shows here."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.learners.interface import fingerprint, spec_of
from iccl_jax._src.networks.architecture import CUSTOM, READ_OUTS, TOKENS, VARIANTS, NetworkFactory
from iccl_jax._src.networks.stack import BLOCKS
from iccl_jax._src.storage import user_code
from iccl_jax._src.storage.models import StoredModel, open_trained
from iccl_jax._src.tasks.classes import CLASS_FAMILIES
from iccl_jax._src.tasks.distribution import FAMILY_SETTINGS, TaskDistribution
from iccl_jax._src.tasks.labels import Number
from iccl_jax._src.tasks.losses import LOSSES
from iccl_jax._src.tasks.spec import require_fit
from iccl_jax._src.training.own_prompts import USUAL_SAMPLER_POINTS, OwnPrompts, source_of
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.settings import TrainSettings

SIZES = {
    "tiny": {"layers": 3, "heads": 2, "width": 64},
    "standard": {"layers": 12, "heads": 8, "width": 256},
}
_LIMITS = {
    "dims": 4096,
    "points": 16384,
    "positions": 18432,
    "layers": 256,
    "heads": 256,
    "width": 16384,
    "state_size": 1024,
}
_CHOICES = {
    "recipe": ("fast", "garg"),
    "precision": ("auto", "float32", "bfloat16"),
    "loss": LOSSES,
    "size": SIZES,
    "tokens": TOKENS,
    "read_out": READ_OUTS,
    "variant": VARIANTS,
}
_MOST_CUES = 256
_LEARNING_RATES = {"fast": 0.01, "garg": 1e-4}
_MARGIN_SHARE = 1 / 8
_STREAM_SETTINGS = ("change_rate", "return_rate", "vary_scale", "vary_skew")
# What a run takes over from the model that it starts from, beside that model's architecture.
_TASK_SETTINGS = (
    *(field.name for field in dataclasses.fields(TaskDistribution) if field.name != "dims"),
    *_STREAM_SETTINGS,
)


def _checked_network(network: Any) -> str | NetworkFactory:
    """Returns a user's network, or ours as names joined by commas."""
    if callable(network) or (isinstance(network, str) and user_code.names_python_file(network)):
        return user_code.network(network)
    if isinstance(network, str) and network.endswith(".py"):
        raise InputError(f"Name the class in your file too, as in `network={network}:MyNetwork`.")
    names = network.split(",") if isinstance(network, str) else network
    if not isinstance(names, Sequence) or not names:
        raise InputError(
            "`network` must be a name, a list of names or a Flax module's class, but got "
            f"{network!r}."
        )
    return ",".join(checks.one_of("network", str(name).strip(), BLOCKS) for name in names)


def _given(settings: TrainSettings) -> dict[str, Any]:
    """Returns the settings that are not None, checked one by one, with `size` spelled out."""
    given = {name: value for name, value in vars(settings).items() if value is not None}
    for name in given.keys() & _CHOICES.keys():
        checks.one_of(name, given[name], _CHOICES[name])
    for name in given.keys() & _LIMITS.keys():
        given[name] = checks.whole_number(name, given[name], most=_LIMITS[name])
    for name in given.keys() & {"change_rate", "return_rate"}:
        checks.probability(name, given[name])
    for name in given.keys() & {"learning_rate", "query_key_gain"}:
        given[name] = checks.positive_number(name, given[name])
    given["batch_size"] = checks.whole_number("batch_size", settings.batch_size, most=2**20)
    given["seed"] = checks.whole_number("seed", settings.seed, 0, checks.MAX_SEED)
    if "cues" in given:
        given["cues"] = checks.whole_number("cues", given["cues"], 0, _MOST_CUES)
    if "margin" in given:
        given["margin"] = checks.whole_number("margin", given["margin"], 0, _LIMITS["points"])
    if "steps" in given:
        given["steps"] = checks.whole_number("steps", given["steps"])
    if "teacher" in given:
        given["teacher"] = user_code.function(given["teacher"], "teacher", "(xs, ys)")
    if "init_from" in given:
        given["init_from"] = str(given["init_from"])
    if "network" in given:
        given["network"] = _checked_network(given["network"])
        if isinstance(given["network"], str) and "," in given["network"]:
            given.setdefault("layers", given["network"].count(",") + 1)
    return SIZES.get(given.pop("size", None), {}) | given


def _inherited_tasks(parent: StoredModel, given: Mapping[str, Any]) -> dict[str, Any]:
    if "source" in given:
        return {}
    stored = {**(parent.settings or {}), **vars(parent.measured_on)}
    inherited = {name: stored[name] for name in _TASK_SETTINGS if name in stored}
    if "family" not in given:
        if inherited["family"] == CUSTOM:
            raise InputError(
                f"{parent.name} was trained on prompts that its folder does not hold. "
                "Give `family`, `sampler` or `tasks`."
            )
        return inherited
    # Classes belong to the architecture as well.
    afresh = FAMILY_SETTINGS - ({"classes"} if given["family"] in CLASS_FAMILIES else set())
    if given["family"] != inherited["family"] and "noisy_linear" in (
        given["family"],
        inherited["family"],
    ):
        afresh |= {"noise_std"}
    return {name: value for name, value in inherited.items() if name not in afresh}


def _inherited(parent: StoredModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the architecture and the tasks of the model that a run starts from."""
    model = parent.trained
    architecture = dict(vars(model.architecture))
    if not model.architecture.has_position_table:
        del architecture["positions"]
    for name in architecture.keys() & given.keys():
        if architecture[name] != given[name]:
            raise InputError(
                f"`init_from` has {name}={architecture[name]}, but {given[name]} was asked for. "
                "Leave it unset."
            )
    inherited = architecture | _inherited_tasks(parent, given)
    if given.get("change_rate") == 0:
        inherited.pop("return_rate", None)
    has_classes = given.get("family", inherited.get("family")) in CLASS_FAMILIES
    if "source" not in given and (
        has_classes != bool(model.classes) or model.architecture.label_size
    ):
        label = model.architecture.label.description
        raise InputError(f"`init_from` predicts {label}, which this `family` does not fit.")
    return inherited | {
        "points": model.trained_points,
        "init_from_weights": fingerprint(model, model.dims),
    }


def _lengths(values: Mapping[str, Any]) -> dict[str, int]:
    """Returns `points`, `margin` and `positions`."""
    is_linear = TaskDistribution(family=values["family"]).is_linear
    usual_points = ((2 if is_linear else 5) * values["dims"] + 1) * max(1, values.get("cues", 0))
    points = values.get("points", min(usual_points, values.get("positions", _LIMITS["points"])))
    network = values.get("network", "gpt2")
    may_learn_positions = callable(network) or "gpt2" in network
    # A sampler may lay out its prompt by the length, so it is asked for no other than the user
    # named.
    has_margin = (
        may_learn_positions and values["recipe"] == "fast" and values.get("source") != "sampler"
    )
    usual_margin = math.ceil(points * _MARGIN_SHARE) if has_margin else 0
    room = values.get("positions", math.inf) - points
    margin = values.get("margin", max(0, min(usual_margin, room)))
    if room < margin:
        raise InputError(
            f"`positions` ({values['positions']}) must be at least `points` ({points}) and the "
            f"`margin` ({margin})."
        )
    return {
        "points": points,
        "margin": margin,
        "positions": values.get("positions", points + margin),
    }


def _require_consistent(run: ResolvedRun) -> None:
    checks.checked(
        "vary_scale", run.vary_scale, "from 1 to 1,000", lambda x: (x >= 1) & (x <= 1000), ndim=(0,)
    )
    checks.non_negative("vary_skew", run.vary_skew)
    if run.return_rate and not run.change_rate:
        raise InputError(
            "`return_rate` needs a `change_rate` above 0: no task can return where none changes."
        )
    if run.cues and run.change_rate and run.source == "family":
        raise InputError(
            "With cues each prompt draws its own chance of a change. Leave `change_rate` unset."
        )
    if run.classes:
        for name in ("loss", "vary_scale", "vary_skew"):
            if getattr(run, name) != getattr(ResolvedRun, name):
                raise InputError(f"`{name}` does not apply to classes. Leave it unset.")
    if (
        checks.whole_number("`first_scored`", run.first_scored, 0, run.points - 1)
        and run.source != "sampler"
    ):
        raise InputError(
            "`first_scored` needs a `sampler`, as a curriculum has shorter prompts too."
        )
    if run.teacher is not None:
        if run.architecture.label != Number():
            raise InputError("A `teacher` is for labels that are numbers.")
        require_fit(
            "The `teacher`",
            spec_of(run.teacher),
            dataclasses.replace(run.architecture.spec, max_points=run.training_points),
        )
    run.architecture.require_consistent()
    if run.positions != run.training_points and not run.architecture.has_position_table:
        raise InputError(
            "`positions` applies only to gpt2. Other networks run on under `allow_longer` without "
            "it."
        )


def _require_effect(settings: TrainSettings, run: ResolvedRun) -> None:
    """Refuses what would change nothing, as two such runs would pass for a comparison."""
    if run.own_network and (settings.layers or settings.heads):
        raise InputError(
            "Your own network is given only its width. Leave `layers` and `heads` unset."
        )
    if settings.variant == "long_memory" and not run.architecture.is_recurrent:
        raise InputError("`variant` applies only to mamba2 and gated_deltanet. Leave it unset.")


def resolve(
    settings: TrainSettings,
    begun_as: ResolvedRun | None = None,
    own_prompts: OwnPrompts | None = None,
) -> ResolvedRun:
    """Checks the settings, and fills in every default.

    Args:
        settings: What the user gave.
        begun_as: The stored run that is to be resumed. Where a default has changed since it began,
            it keeps its own value.
        own_prompts: Lets several runs share a user's sampler.
    """
    own_prompts = own_prompts or OwnPrompts()
    given = _given(settings)
    parent = None
    if settings.init_from is not None:
        own_network = given["network"] if callable(given.get("network")) else None
        parent = open_trained(given["init_from"], network=own_network)
    has_family = source_of(settings) == "family"
    if not has_family:
        given = _with_own_prompts(settings, given, parent, own_prompts)
    values: dict[str, Any] = {"family": "linear", "dims": 20, **SIZES["tiny"]}
    if parent is not None:
        if begun_as is not None and has_family:
            given = {name: getattr(begun_as, name) for name in (*_TASK_SETTINGS, "points")} | given
        values |= _inherited(parent, given)
    if begun_as is not None:
        values |= {"margin": begun_as.margin, "variant": begun_as.variant}
    values |= given
    values |= _lengths(values)
    values.setdefault("noise_std", float(values["family"] == "noisy_linear"))
    values.setdefault("learning_rate", _LEARNING_RATES[settings.recipe])
    values.setdefault(
        "steps", 500_000 if settings.recipe == "garg" else 1500 if values["dims"] <= 5 else 6400
    )
    run = ResolvedRun(**values)
    run = run.normalized() if has_family else own_prompts.attached(run, settings, begun_as)
    _require_consistent(run)
    if begun_as is None:
        _require_effect(settings, run)
    return run


def _with_own_prompts(
    settings: TrainSettings,
    given: Mapping[str, Any],
    parent: StoredModel | None,
    own_prompts: OwnPrompts,
) -> dict[str, Any]:
    """Replaces `sampler` or `tasks` by the settings that follow from it."""
    usual: dict[str, Any] = {}
    if settings.sampler is not None:
        usual["points"] = parent.model.trained_points if parent else USUAL_SAMPLER_POINTS
        usual["classes"] = parent.trained.classes if parent else None
    completed = usual | dict(given)
    completed |= own_prompts.implied_settings(settings, completed, completed.get("points", 0))
    return {name: value for name, value in completed.items() if name not in ("sampler", "tasks")}
