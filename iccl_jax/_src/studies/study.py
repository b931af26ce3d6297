"""What a study is: settings give a Dataset, which says how it was made, and from which its exhibit
is drawn.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import xarray as xr

from iccl_jax._src.base.settings import as_json
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.storage import files
from iccl_jax._src.studies.measurements import Measurements
from iccl_jax._src.studies.settings import ReportSettings
from iccl_jax._src.studies.setup import Setup

RECORDED = Path(__file__).parents[2] / "recorded"
# The settings of every study that measures `--model`.
MEASURING_FLAGS = (
    "model",
    "network",
    "dims",
    "allow_longer",
    "num_tasks",
    "train_length",
    "num_prompts",
    "num_probes",
    "seed",
)


@dataclasses.dataclass(frozen=True)
class Context:
    """What a study is run with.

    Those that train models keep their runs under `folder`, the report's own.
    """

    settings: ReportSettings
    folder: Path
    setup: Setup
    measurements: Measurements

    @classmethod
    def of(cls, settings: ReportSettings, folder: Path) -> Self:
        setup = Setup(settings)
        return cls(settings, folder, setup, Measurements(setup))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(Exhibit):
    """An exhibit of the report, with the code that makes its Dataset.

    Attributes:
        run: Returns the Dataset.
        flags: The settings that it reads, which its own binary offers.
        is_recorded: Whether it is so slow that the report shows its shipped results.
        trial: For a study with shipped results: `run` at a tiny size, which the tests call.
        has_data: Whether the settings give the data that a recorded study needs to run again.
    """

    run: Callable[[Context], xr.Dataset]
    flags: tuple[str, ...] = ()
    is_recorded: bool = False
    trial: Callable[[Context], xr.Dataset] | None = None
    has_data: Callable[[ReportSettings], bool] = lambda _: True

    def is_read(self, settings: ReportSettings) -> bool:
        """Whether the report shows its shipped results, instead of running it."""
        return self.is_recorded and not (settings.rerun_recorded and self.has_data(settings))

    def dataset(self, context: Context) -> xr.Dataset:
        if self.is_read(context.settings):
            return noted(
                recorded(self.name),
                "Recorded: these results ship with the package, and this run's settings play no "
                f"part in them. experiments/{self.name}.py makes them again.",
            )
        settings = {
            name: value for name, value in as_json(context.settings).items() if name in self.flags
        }
        return self.run(context).assign_attrs(
            settings=json.dumps(settings), versions=json.dumps(files.versions())
        )


def recorded(name: str) -> xr.Dataset:
    return xr.load_dataset(RECORDED / f"{name}.nc", engine="scipy")


def made_with(
    dataset: xr.Dataset, design: object, fingerprints: Mapping[str, str | None]
) -> xr.Dataset:
    """Notes in a slow study's Dataset the dataclass of its sizes, and the fingerprints of its
    models and data.
    """
    return dataset.assign_attrs(
        design=json.dumps(as_json(design)), fingerprints=json.dumps(dict(fingerprints))
    )
