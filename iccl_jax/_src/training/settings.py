"""What a training run is: every setting that changes its weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import as_json, setting
from iccl_jax._src.networks.architecture import CUSTOM, READ_OUTS, TOKENS, Architecture, NetworkFactory
from iccl_jax._src.networks.network import BLOCKS
from iccl_jax._src.storage import user_code
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.tasks.classes import CLASS_FAMILIES
from iccl_jax._src.tasks.cues import with_cues
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.losses import LOSSES
from iccl_jax._src.tasks.switching import Revisiting, Switching, SwitchingFamily, random_sequence
from iccl_jax._src.tasks.tasks import Tasks, sample_examples
from iccl_jax._src.tasks.varied_inputs import VariedInputTasks

SIZES = {"tiny": {"layers": 3, "heads": 2, "width": 64}, "standard": {"layers": 12, "heads": 8, "width": 256}}
_LIMITS = {
    "dims": 4096,
    "points": 16384,
    "positions": 16384,
    "layers": 256,
    "heads": 256,
    "width": 16384,
    "state_size": 1024,
}
_MOST_CUES = 256
_LEARNING_RATES = {"fast": 0.01, "garg": 1e-4}


def _checked_network(network: Any) -> str | NetworkFactory:
    """Returns a user's network, or ours as names joined by commas."""
    if callable(network) or (isinstance(network, str) and user_code.names_python_file(network)):
        return user_code.network(network)
    if isinstance(network, str) and network.endswith(".py"):
        raise InputError(f"Name the class in your file too, as in --network={network}:MyNetwork.")
    names = network.split(",") if isinstance(network, str) else network
    if not isinstance(names, Sequence) or not names:
        raise InputError(f"network must be a name, a list of names or a Flax module's class, but got {network!r}.")
    return ",".join(checks.one_of("network", str(name).strip(), BLOCKS) for name in names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(TaskDistribution):
    """The settings of `train`. Each is also a flag of `iccl train`, whose `--help` describes it."""

    points: int | None = setting(
        None, help="Points in the longest prompt. Default: 2 dims + 1, or 5 dims + 1 if not linear; times --cues."
    )
    change_rate: float = setting(0.0, help="The chance that the task changes at a point. 0 gives one task a prompt.")
    return_rate: float = setting(0.0, help="The chance that a change goes back to an earlier task of the prompt.")
    cues: int = setting(0, help="One-hot cues that say which task a point is of. Each prompt deals them out anew.")
    vary_scale: float = setting(1.0, help="Each prompt scales its inputs by a factor from 1 / this to this.")
    vary_skew: float = setting(
        0.0, help="Each prompt's inputs have variances 1 / i^s along random directions, for an s from 0 to this."
    )
    network: str | Sequence[str] | NetworkFactory = setting(
        "gpt2", help="gpt2, llama, mamba2 or gated_deltanet; a list with one for each layer; or your own file.py:name."
    )
    tokens: str = setting("interleaved", help="interleaved (x, then y), or paired: one token a point, twice as fast.")
    read_out: str = setting(
        "label", help="label, or weights: the network gives d numbers, and their product with x is the prediction."
    )
    state_size: int | None = setting(
        None, help="Each recurrent head's key size, or a pure llama's head size. Default: width / heads."
    )
    positions: int | None = setting(None, help="Points that gpt2 has position embeddings for. Default: --points.")
    size: str | None = setting(None, help="tiny (the default; 3 layers, 2 heads, width 64) or standard (12, 8, 256).")
    layers: int | None = setting(None, help="Overrides the layers of --size. Your own network gets only the width.")
    heads: int | None = setting(None, help="Overrides the attention heads of --size.")
    width: int | None = setting(None, help="Overrides the width of --size.")
    recipe: str = setting("fast", help="fast, or garg for the procedure of Garg et al. (2022).")
    steps: int | None = setting(None, help="Default: 500,000 for garg; for fast, 1,500 up to 5 dims and 6,400 above.")
    batch_size: int = setting(64, help="Prompts in a step, over all devices.")
    learning_rate: float | None = setting(None, help="Default: 0.01 for fast (Adam gets 0.3 of it), 1e-4 for garg.")
    query_key_gain: float = setting(0.3, help="Under fast, scales the initial query and key weights.")
    loss: str = setting(
        "squared", help="squared, or huber, which large errors sway less. Classes always have the logistic loss."
    )
    precision: str = setting("auto", help="float32, bfloat16, or auto: bfloat16 under fast where the device has it.")
    init_from: str | None = setting(None, help="Start from this model's weights and shape, without a curriculum.")
    seed: int = setting(0, help="Seeds the initial weights and the batches.")

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Architecture)})

    def training_tasks(self) -> Tasks:
        """Returns what a training prompt is drawn from: one task, or a random sequence of them."""
        if self.cues:
            schedule = Revisiting(self.cues, self.points_per_cued_task)
            return random_sequence(with_cues(self._varied_tasks(self.cues)), schedule)
        if self.change_rate and self.family == "mixture":
            # Its inputs change with its labels, which a family of functions cannot express.
            return random_sequence(self.tasks(self.points or 1), Switching(self.change_rate, self.return_rate))
        tasks: Any = self._varied_tasks(1)
        if self.change_rate:
            return dataclasses.replace(tasks, family=SwitchingFamily(tasks.family, self.change_rate, self.return_rate))
        return tasks

    @property
    def points_per_cued_task(self) -> int:
        """The points that a cued prompt has for each task, at the least: 2 d + 1, if all its cues can then be used."""
        return max(1, min(2 * (self.dims or 0) + 1, (self.points or 0) // max(self.cues, 1)))

    def _varied_tasks(self, num_tasks: int) -> Tasks:
        tasks = self.tasks(num_tasks)
        if self.vary_scale == 1 and not self.vary_skew:
            return tasks
        return VariedInputTasks(**vars(tasks), most_scale=self.vary_scale, most_skew=self.vary_skew)

    def resolved(self) -> Self:
        """Returns checked settings in which no default is left open."""
        checks.one_of("recipe", self.recipe, _LEARNING_RATES)
        checks.one_of("precision", self.precision, ("auto", "float32", "bfloat16"))
        checks.one_of("loss", self.loss, LOSSES)
        for name in ("change_rate", "return_rate"):
            checks.probability(name, getattr(self, name))
        if self.return_rate and not self.change_rate:
            raise InputError("return_rate needs a change_rate above 0: no task can return where none changes.")
        self._check_prompts()
        shape: dict[str, Any] = dict(SIZES[checks.one_of("size", self.size or "tiny", SIZES)])
        given = {name: getattr(self, name) for name in _LIMITS if getattr(self, name) is not None}
        given = {name: checks.whole_number(name, value, most=_LIMITS[name]) for name, value in given.items()}
        network = _checked_network(self.network)
        if isinstance(network, str) and "," in network:
            given.setdefault("layers", network.count(",") + 1)
        chosen = {"network": network, "tokens": checks.one_of("tokens", self.tokens, TOKENS), "cues": self.cues}
        chosen["read_out"] = checks.one_of("read_out", self.read_out, READ_OUTS)
        given |= {name: value for name, value in chosen.items() if value != getattr(TrainSettings, name)}
        if self.init_from is not None:
            shape = self._inherited_shape((shape if self.size else {}) | given)
        shape = chosen | shape | given
        dims = shape.setdefault("dims", 20)
        usual_points = ((2 if self.is_linear else 5) * dims + 1) * max(1, shape["cues"])
        shape.setdefault("points", min(usual_points, shape.get("positions", _LIMITS["points"])))
        shape.setdefault("positions", shape["points"])
        if shape["positions"] < shape["points"]:
            raise InputError(f"positions ({shape['positions']}) must be at least points ({shape['points']}).")
        steps = 500_000 if self.recipe == "garg" else 1500 if dims <= 5 else 6400
        rate = _LEARNING_RATES[self.recipe] if self.learning_rate is None else self.learning_rate
        checks.positive("learning_rate", rate)
        checks.positive("query_key_gain", self.query_key_gain)
        changes: dict[str, Any] = {
            "size": None,
            "steps": checks.whole_number("steps", steps if self.steps is None else self.steps),
            "batch_size": checks.whole_number("batch_size", self.batch_size, most=2**20),
            "seed": checks.whole_number("seed", self.seed, 0, checks.MAX_SEED),
            "learning_rate": float(rate),
            "query_key_gain": float(self.query_key_gain),
            "init_from": None if self.init_from is None else str(self.init_from),
        }
        resolved = dataclasses.replace(self, **shape, **changes).normalized()
        resolved.architecture.require_consistent()
        if resolved.positions != resolved.points and not resolved.architecture.has_position_table:
            raise InputError("positions applies only to gpt2. Other networks run on under allow_longer without it.")
        return resolved

    def _check_prompts(self) -> None:
        checks.whole_number("cues", self.cues, 0, _MOST_CUES)
        checks.checked("vary_scale", self.vary_scale, "from 1 to 1,000", lambda x: (x >= 1) & (x <= 1000), ndim=(0,))
        checks.non_negative("vary_skew", self.vary_skew)
        if self.cues and self.change_rate:
            raise InputError("With cues each prompt draws its own chance of a change. Leave change_rate unset.")
        if self.family in CLASS_FAMILIES:
            for name in ("loss", "vary_scale", "vary_skew"):
                if getattr(self, name) != getattr(TrainSettings, name):
                    raise InputError(f"{name} does not apply to classes. Leave it unset.")

    def _inherited_shape(self, asked: dict[str, Any]) -> dict[str, Any]:
        own = asked["network"] if callable(asked.get("network")) else None
        model = load_model(str(self.init_from), network=own)
        shape = dict(vars(model.architecture))
        asked_classes = (self.classes or shape["classes"] or 2) if self.family in CLASS_FAMILIES else None
        if asked_classes != shape["classes"]:
            raise InputError(f"init_from has classes={shape['classes']}, but this family has {asked_classes}.")
        if not model.architecture.has_position_table:
            shape["positions"] = asked.get("points", model.trained_points)
        for name, value in asked.items():
            if shape.get(name, value) != value:
                raise InputError(f"init_from has {name}={shape[name]}, but {value} was asked for. Leave it unset.")
        return shape | {"points": model.trained_points}

    def to_json(self) -> dict[str, Any]:
        """Returns the settings as a manifest stores them."""
        stored = dataclasses.replace(self, network=CUSTOM) if callable(self.network) else self
        if isinstance(self.family, str):
            return as_json(stored)
        # A function cannot be stored, but a few of its labels tell on resuming whether it is the same one.
        labels = np.asarray(sample_examples(jax.random.key(0), self.tasks(), 8)[1])
        return as_json(dataclasses.replace(stored, family="custom")) | {"family_labels": [f"{y:.3g}" for y in labels]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredTrainSettings(TrainSettings):
    """All that must be the same when a run resumes: its settings, and what stands for those that cannot be stored."""

    family_labels: tuple[str, ...] | None = None
    init_from_weights: str | None = None
