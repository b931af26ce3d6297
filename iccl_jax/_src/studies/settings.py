"""The report's settings."""

import dataclasses

from iccl_jax._src.base import checks
from iccl_jax._src.base.settings import setting
from iccl_jax._src.measure.sampling import Sampling, checked_grid
from iccl_jax._src.storage.user_code import NETWORK_HELP


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportSettings(Sampling):
    model: str = setting(
        "iccl:linear",
        help="The model to measure: a shipped name, a run's folder, or file.py:function.",
    )
    network: str | None = setting(None, help=NETWORK_HELP)
    fixed_examples: int = setting(20, help="M wherever it is not varied.")
    degrees: tuple[float, ...] = setting(
        (0, 15, 30, 45, 60, 90), help="The grid of angles between tasks."
    )
    train_length: float | None = setting(
        None, help="N of the theory and the attention layer. Default: 2 d."
    )
    standard_model: str | None = setting(
        None, help="A larger GPT-2, which model_size compares with `model`."
    )
    language_model: str = setting(
        "HuggingFaceTB/SmolLM2-360M-Instruct", help="`rerun_recorded`: the language model to run."
    )
    text_tasks: str = setting(
        "iccl:paper",
        help="`rerun_recorded`: its task file, which must hold SST-2 and then AG News.",
    )
    haystack_model: str = setting(
        "HuggingFaceTB/SmolLM2-360M-Instruct", help="`rerun_recorded`: Task Haystack's model."
    )
    haystack_tasks: str | None = setting(
        None,
        help="`rerun_recorded`: Task Haystack's folder. Without it, that study stays recorded.",
    )
    rerun_recorded: bool = setting(
        False, help="Run the recorded studies, which takes hours, instead of reading them."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("num_tasks", self.num_tasks, 2, 100)
        checks.whole_number("fixed_examples", self.fixed_examples)
        checks.checked(
            "degrees", self.degrees, "from 0 to 180", lambda angle: (angle >= 0) & (angle <= 180)
        )
        object.__setattr__(
            self, "degrees", checked_grid("degrees", tuple(map(float, self.degrees)))
        )
        if self.train_length is not None:
            checks.positive("train_length", self.train_length)
