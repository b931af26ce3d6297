"""Surrogates of the shipped models, which two studies share.

Each is fitted once, and kept in the report's folder.
"""

import dataclasses

from iccl_jax._src.base.pytrees import short_hash
from iccl_jax._src.fitting.surrogate_fit import surrogate
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.predictors.surrogate import Surrogate
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import open_model
from iccl_jax._src.storage.surrogates import load_surrogate, save_surrogate
from iccl_jax._src.studies.study import Context


@dataclasses.dataclass(frozen=True)
class Fit:
    """A shipped model and its surrogate's ranges. `num_prompts` is None for the default fit."""

    model: str
    max_tasks: int
    max_points: int
    num_prompts: int | None = None


FITS = {
    fit.model: fit
    for fit in (
        Fit("iccl:linear", 5, 124),
        Fit("iccl:linear-2", 5, 128),
        Fit("iccl:single-task-d5", 5, 50),
        Fit("iccl:task-sequences-d5", 5, 49),
        Fit("iccl:cued-d5", 4, 52),
    )
}
TINY_FIT = Fit("iccl:single-task-d5", 2, 17, 256)


def fitted_surrogate(context: Context, fit: Fit) -> Surrogate:
    stored = open_model(fit.model)
    seed = context.settings.seed
    name = short_hash(
        repr((fit, seed, fingerprint(stored.model, stored.dims), files.versions())).encode()
    )
    path = context.folder / "runs" / f"surrogate_{name}.json"
    if not path.exists():
        sizes = {"dims": stored.dims, "max_tasks": fit.max_tasks, "max_points": fit.max_points}
        noise = stored.measured_on.noise_std
        found = surrogate(
            stored.model,
            **sizes,
            noise_std=noise,
            past_queries="labelled",
            seed=seed,
            num_prompts=fit.num_prompts,
        )  # type: ignore[arg-type]
        with files.writing_to(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        save_surrogate(found, path)
    return load_surrogate(path)
