"""What a user asks of a training run: every setting that changes its weights."""

import dataclasses
from collections.abc import Sequence

from iccl_jax._src.base.settings import setting
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.networks.architecture import NetworkFactory
from iccl_jax._src.tasks.families import Family
from iccl_jax._src.tasks.samplers import SamplerFunction
from iccl_jax._src.tasks.tasks import Tasks


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The settings of `train`. Each is also a flag of `iccl train`, whose `--help` describes it.

    A setting that is None takes its default or, with `init_from`, that model's value.
    """

    sampler: str | SamplerFunction | None = setting(
        None,
        help="Your own prompts, in place of a `family`: file.py:name of a function (key, points) "
        "-> (xs, ys). Its labels are numbers, vectors, or `classes`.",
    )
    tasks: Tasks | None = setting(
        None,
        help="Any tasks, in place of a `family`. A prompt holds one of them; with cues or a "
        "`change_rate`, several.",
        is_flag=False,
    )
    family: str | Family | None = setting(
        None,
        help="linear (the default), noisy_linear, sparse, relu or tree; for classes, "
        "linear_classes or mixture.",
    )
    dims: int | None = setting(None, help="The inputs' dimension d. Default: 20.")
    points: int | None = setting(
        None,
        help="Points in the longest prompt that the model is to take. Default: 2 dims + 1, or 5 "
        "dims + 1 if not linear; times `cues`. For a `sampler`, 64.",
    )
    noise_std: float | None = setting(
        None, help="Label noise, for any family. Default: 0; for noisy_linear, 1."
    )
    covariance: tuple[float, ...] | None = setting(
        None, help="The inputs' d variances, or all d*d entries by rows."
    )
    task_mean: tuple[float, ...] | None = setting(
        None, help="linear: the weights' mean, one value for all or d values. Default: 0."
    )
    task_std: float | None = setting(
        None, help="linear: each weight's standard deviation. Default: 1."
    )
    pool_size: int | None = setting(None, help="linear: draw tasks from a fixed pool of this many.")
    pool_seed: int | None = setting(None, help="linear: seeds the pool. Default: 0.")
    sparsity: int | None = setting(None, help="sparse: the number of non-zero weights. Default: 3.")
    hidden_units: int | None = setting(
        None, help="relu: the width of the hidden layer. Default: 100."
    )
    tree_depth: int | None = setting(None, help="tree: the depth. Default: 4.")
    classes: int | None = setting(
        None, help="The number of classes. Default: 2 for linear_classes and mixture."
    )
    separation: float | None = setting(
        None, help="mixture: the spread of the classes' means over that within a class. Default: 1."
    )
    change_rate: float | None = setting(
        None,
        help="The chance that the task changes at a point. Default: 0, which gives one task a "
        "prompt.",
    )
    return_rate: float | None = setting(
        None,
        help="The chance that a change goes back to an earlier task of the prompt. Default: 0.",
    )
    cues: int | None = setting(
        None,
        help="One-hot cues that say which task a point is of. Each prompt deals them out anew. "
        "Default: 0.",
    )
    vary_scale: float | None = setting(
        None, help="Each prompt scales its inputs by a factor from 1 / this to this. Default: 1."
    )
    vary_skew: float | None = setting(
        None,
        help="Each prompt's inputs have variances 1 / i^s along random directions, for an s from "
        "0 to this. Default: 0.",
    )
    network: str | Sequence[str] | NetworkFactory | None = setting(
        None,
        help="gpt2 (the default), llama, mamba2 or gated_deltanet; a list with one for each "
        "layer; or your own file.py:name.",
    )
    variant: str | None = setting(
        None,
        help="mamba2 and gated_deltanet: reference (the default), as their authors define them, "
        "or long_memory, whose states decay slowly from the start.",
    )
    tokens: str | None = setting(
        None, help="interleaved (the default): x, then y. paired: one token a point, twice as fast."
    )
    read_out: str | None = setting(
        None,
        help="label (the default), or weights: the network gives d numbers, and their product "
        "with x is the prediction.",
    )
    state_size: int | None = setting(
        None,
        help="Each recurrent head's key size, or a pure llama's head size. Default: width / heads.",
    )
    margin: int | None = setting(
        None,
        help="Further points in each training prompt, because learned positions train badly near "
        "its end. Default: an eighth of `points` for gpt2 and your own network under the recipe "
        "fast, and otherwise, or with a `sampler`, 0.",
    )
    positions: int | None = setting(
        None, help="Points that gpt2 has position embeddings for. Default: `points` and the margin."
    )
    size: str | None = setting(
        None, help="tiny (the default; 3 layers, 2 heads, width 64) or standard (12, 8, 256)."
    )
    layers: int | None = setting(
        None, help="Overrides the layers of `size`. Your own network gets only the width."
    )
    heads: int | None = setting(None, help="Overrides the attention heads of `size`.")
    width: int | None = setting(None, help="Overrides the width of `size`.")
    recipe: str = setting("fast", help="fast, or garg for the procedure of Garg et al. (2022).")
    steps: int | None = setting(
        None, help="Default: 500,000 for garg; for fast, 1,500 up to 5 dims and 6,400 above."
    )
    batch_size: int = setting(64, help="Prompts in a step, over all devices.")
    learning_rate: float | None = setting(
        None, help="Default: 0.01 for fast (Adam gets 0.3 of it), 1e-4 for garg."
    )
    query_key_gain: float = setting(
        0.3, help="Under fast, scales the initial query and key weights."
    )
    loss: str = setting(
        "squared",
        help="squared, or huber, which large errors sway less. Classes always have the logistic "
        "loss.",
    )
    teacher: str | Learner | None = setting(
        None,
        help="Train on this learner's predictions, in place of the labels: file.py:name of a JAX "
        "function (xs, ys). Under `read_out=weights`, a filter's whole weights are the target.",
    )
    first_scored: int = setting(
        0,
        help="`sampler`: the first point, from 0, that counts in the loss. Those before it are "
        "only examples.",
    )
    precision: str = setting(
        "auto", help="float32, bfloat16, or auto: bfloat16 under fast where the device has it."
    )
    init_from: str | None = setting(
        None,
        help="Start from this model's weights, without a curriculum, and go on with its tasks "
        "unless a flag says otherwise. `family` begins that family's own settings anew.",
    )
    seed: int = setting(0, help="Seeds the initial weights and the batches.")
