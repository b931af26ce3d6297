"""What a training run is: every setting that changes its weights."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import as_json, setting
from iccl_jax._src.networks.gpt2 import Architecture
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.losses import LOSSES
from iccl_jax._src.tasks.switching import SwitchingFamily
from iccl_jax._src.tasks.tasks import Tasks, sample_examples

SIZES = {"tiny": {"layers": 3, "heads": 2, "width": 64}, "standard": {"layers": 12, "heads": 8, "width": 256}}
_LIMITS = {"dims": 4096, "points": 16384, "positions": 16384, "layers": 256, "heads": 256, "width": 16384}
_LEARNING_RATES = {"fast": 0.01, "garg": 1e-4}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(TaskDistribution):
    """The settings of `train`. Each is also a flag of `iccl train`, whose `--help` describes it."""

    points: int | None = setting(
        None, help="Points in the longest prompt. Default: 2 dims + 1; relu and tree, 5 dims + 1."
    )
    change_rate: float = setting(0.0, help="The chance that the task changes at a point. 0 gives one task a prompt.")
    return_rate: float = setting(0.0, help="The chance that a change goes back to an earlier task of the prompt.")
    positions: int | None = setting(None, help="Points that the model has position embeddings for. Default: --points.")
    size: str | None = setting(None, help="tiny (the default; 3 layers, 2 heads, width 64) or standard (12, 8, 256).")
    layers: int | None = setting(None, help="Overrides the layers of --size.")
    heads: int | None = setting(None, help="Overrides the attention heads of --size.")
    width: int | None = setting(None, help="Overrides the width of --size.")
    recipe: str = setting("fast", help="fast, or garg for the procedure of Garg et al. (2022).")
    steps: int | None = setting(None, help="Default: 500,000 for garg; for fast, 1,500 up to 5 dims and 6,400 above.")
    batch_size: int = setting(64, help="Prompts in a step, over all devices.")
    learning_rate: float | None = setting(None, help="Default: 0.01 for fast (Adam gets 0.3 of it), 1e-4 for garg.")
    query_key_gain: float = setting(0.3, help="Under fast, scales the initial query and key weights.")
    loss: str = setting("squared", help="squared, or huber, which the unpredictable points after a change sway less.")
    precision: str = setting("auto", help="float32, bfloat16, or auto: bfloat16 under fast where the device has it.")
    init_from: str | None = setting(None, help="Start from this model's weights and shape, without a curriculum.")
    seed: int = setting(0, help="Seeds the initial weights and the batches.")

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Architecture)})

    def training_tasks(self) -> Tasks:
        """Returns what a training prompt is drawn from: one task, or a random sequence of them."""
        tasks: Any = self.tasks()
        switching = SwitchingFamily(tasks.family, self.change_rate, self.return_rate)
        return dataclasses.replace(tasks, family=switching) if self.change_rate else tasks

    def resolved(self) -> Self:
        """Returns checked settings in which no default is left open."""
        checks.one_of("recipe", self.recipe, _LEARNING_RATES)
        checks.one_of("precision", self.precision, ("auto", "float32", "bfloat16"))
        checks.one_of("loss", self.loss, LOSSES)
        for name in ("change_rate", "return_rate"):
            checks.probability(name, getattr(self, name))
        if self.return_rate and not self.change_rate:
            raise InputError("return_rate needs a change_rate above 0: no task can return where none changes.")
        shape: dict[str, Any] = dict(SIZES[checks.one_of("size", self.size or "tiny", SIZES)])
        given = {name: getattr(self, name) for name in _LIMITS if getattr(self, name) is not None}
        given = {name: checks.whole_number(name, value, most=_LIMITS[name]) for name, value in given.items()}
        if self.init_from is not None:
            shape = self._inherited_shape((shape if self.size else {}) | given)
        shape |= given
        dims = shape.setdefault("dims", 20)
        shape.setdefault(
            "points", min((2 if self.is_linear else 5) * dims + 1, shape.get("positions", _LIMITS["points"]))
        )
        shape.setdefault("positions", shape["points"])
        if shape["positions"] < shape["points"]:
            raise InputError(f"positions ({shape['positions']}) must be at least points ({shape['points']}).")
        if shape["width"] % shape["heads"]:
            raise InputError(f"width ({shape['width']}) must be a multiple of heads ({shape['heads']}).")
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
        return dataclasses.replace(self, **shape, **changes).normalized()

    def _inherited_shape(self, asked: dict[str, int]) -> dict[str, int]:
        model = load_model(str(self.init_from))
        shape = dataclasses.asdict(model.architecture)
        for name, value in asked.items():
            if shape.get(name, value) != value:
                raise InputError(f"init_from has {name}={shape[name]}, but {value} was asked for. Leave it unset.")
        return shape | {"points": model.trained_points}

    def to_json(self) -> dict[str, Any]:
        """Returns the settings as a manifest stores them."""
        if isinstance(self.family, str):
            return as_json(self)
        # A function cannot be stored, but a few of its labels tell on resuming whether it is the same one.
        labels = np.asarray(sample_examples(jax.random.key(0), self.tasks(), 8)[1])
        return as_json(dataclasses.replace(self, family="custom")) | {"family_labels": [f"{y:.3g}" for y in labels]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredTrainSettings(TrainSettings):
    """All that must be the same when a run resumes: its settings, and what stands for those that cannot be stored."""

    family_labels: tuple[str, ...] | None = None
    init_from_weights: str | None = None
