"""Run folders of the PyTorch code of Garg et al. (2022): `config.yaml`, and `state.pt` or
`model_<step>.pt`.
"""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.networks.architecture import Architecture, Params
from iccl_jax._src.networks.network import abstract_params

CONFIG = "config.yaml"
_SHAPE = {
    "dims": "n_dims",
    "positions": "n_positions",
    "layers": "n_layer",
    "heads": "n_head",
    "width": "n_embd",
}
_MODULES = {
    "read_in": "_read_in",
    "read_out": "_read_out",
    "position": "_backbone.wpe",
    "final_norm": "_backbone.ln_f",
    "attention_norm": "ln_1",
    "attention_in": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}
_FAMILIES = {
    "linear_regression": "linear",
    "noisy_linear_regression": "noisy_linear",
    "sparse_linear_regression": "sparse",
    "relu_2nn_regression": "relu",
    "decision_tree": "tree",
}
_TASK_OPTIONS = {
    "sparsity": "sparsity",
    "hidden_layer_size": "hidden_units",
    "depth": "tree_depth",
    "noise_std": "noise_std",
}


def _read_weights(path: Path) -> dict[str, Any]:
    torch = optional_module("torch", "torch")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than weights, which is unsafe to load "
            f"({type(error).__name__})."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a dictionary of weights.")
    return content


def weight_files(folder: Path) -> dict[int, Path]:
    """Returns the file of each saved step."""
    matches = (re.fullmatch(r"model_(\d+)\.pt", path.name) for path in folder.glob("model_*.pt"))
    found = {int(match[1]): folder / match[0] for match in matches if match}
    if (state := folder / "state.pt").exists():
        # Without a step of its own it is the run's latest file, and the curriculum is taken as
        # finished.
        found[int(_read_weights(state).get("train_step", np.iinfo(np.int32).max))] = state
    return found


def params_from_torch(weights: Mapping[str, Any], shape: Architecture) -> Params:
    def convert(path: Any, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        *block, module, kind = (part.key for part in path)
        prefix = f"_backbone.h.{block[1].removeprefix('block')}." if block else ""
        name = f"{prefix}{_MODULES[module]}.{'bias' if kind == 'bias' else 'weight'}"
        if name not in weights:
            raise InputError(f"The weights lack {name}, which {CONFIG} calls for.")
        array = weights[name].detach().float().numpy()
        # A torch Linear stores [out, in], while GPT-2's Conv1D stores [in, out] as Flax does.
        array = array.T if module.startswith("read_") else array
        if array.shape != expected.shape:
            raise InputError(
                f"{name} has shape {array.shape}, but {CONFIG} calls for {expected.shape}."
            )
        return array

    if f"_backbone.h.{shape.layers}.ln_1.weight" in weights:
        raise InputError(
            f"The weights have more than the {shape.layers} layers that {CONFIG} calls for."
        )
    return jax.tree.map_with_path(convert, abstract_params(shape))


def _reached(schedule: Mapping[str, int], step: int) -> int:
    """A checkpoint from the middle of the curriculum has not seen its last length or dimension."""
    if not {"start", "inc", "interval"} <= schedule.keys():
        return schedule["end"]
    # A checkpoint on the edge of a stage has had only one step of it.
    stage = max(step - 1, 0) // schedule["interval"]
    return min(schedule["end"], schedule["start"] + schedule["inc"] * stage)


def pool_remark(name: str, size: int) -> str:
    return (
        f"{name} was trained on a pool of {size} tasks, which its folder does not hold. It is "
        "measured on tasks that it never saw, where a model that memorised its pool does badly."
    )


def load(folder: Path, weights_file: Path, step: int) -> tuple[TrainedModel, dict[str, Any]]:
    """Returns the model, and its training settings under our names."""
    path = folder / CONFIG
    try:
        config = yaml.safe_load(path.read_bytes())
        model = config["model"]
        training = config["training"]
        checks.one_of(f"model.family in {path}", model["family"], ["gpt2"])
        sizes: dict[str, Any] = {
            ours: checks.whole_number(f"model.{theirs} in {path}", model[theirs])
            for ours, theirs in _SHAPE.items()
        }
        points = checks.whole_number(
            f"The curriculum's length in {path}", _reached(training["curriculum"]["points"], step)
        )
        live = _reached(training["curriculum"].get("dims") or {"end": sizes["dims"]}, step)
        live = checks.whole_number(
            f"The curriculum's dimensions in {path}", live, most=sizes["dims"]
        )
        # The second fixes whole prompts, and so their tasks too.
        pools = (
            name
            for name in ("num_tasks", "num_training_examples")
            if training.get(name) is not None
        )
        pool = min(
            (checks.whole_number(f"training.{name} in {path}", training[name]) for name in pools),
            default=None,
        )
        options = training.get("task_kwargs") or {}
        # Our families cannot stand for a rescaled or unknown task.
        family = (
            _FAMILIES.get(training["task"], "custom")
            if options.keys() <= _TASK_OPTIONS.keys()
            else "custom"
        )
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not the full configuration of a Garg et al. run: {error} is missing."
        ) from error
    if sizes["width"] % sizes["heads"]:
        raise InputError(f"model.n_embd in {path} must be a multiple of model.n_head.")
    shape = Architecture(**sizes)
    content = _read_weights(weights_file)
    params = params_from_torch(content.get("model_state_dict", content), shape)
    settings = {
        "family": family,
        "noise_std": 0.0,
        **sizes,
        "points": points,
        "recipe": "garg",
        "training": repr(training),
    }
    settings |= {
        ours: options[theirs] for theirs, ours in _TASK_OPTIONS.items() if theirs in options
    }
    if live < shape.dims:
        settings["covariance"] = [1.0] * live + [0.0] * (shape.dims - live)
        note(
            f"{folder} was trained with {live} of its {shape.dims} dimensions live. The others "
            "are 0 in its own tasks."
        )
    if pool is not None:
        settings |= {"pool_size": pool} if family in ("linear", "noisy_linear") else {}
        settings["unknown_pool"] = pool
        note(pool_remark(str(folder), pool))
    return TrainedModel(params, shape, min(points, shape.positions)), settings
