"""The peer: GPT-2 for regression in PyTorch, on `transformers.GPT2Model`, under the names of Garg
et al. (2022).

As a script it trains at d=5 on 11 points, until the error after 10 examples reaches a target or the
steps run out.
"""

import argparse
import json
import math
from collections.abc import Callable

import torch
from transformers import GPT2Config, GPT2Model

BATCH_SIZE = 64


class Regressor(torch.nn.Module):
    def __init__(
        self, dims: int, positions: int, layers: int = 3, heads: int = 2, width: int = 64
    ) -> None:
        super().__init__()
        dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        sizes = {"n_positions": 2 * positions, "n_embd": width, "n_layer": layers, "n_head": heads}
        # The word embedding is unused, so one row of it will do.
        config = GPT2Config(
            **sizes, **dropouts, vocab_size=1, bos_token_id=0, eos_token_id=0, use_cache=False
        )
        self._read_in = torch.nn.Linear(dims, width)
        self._backbone = GPT2Model(config)
        self._read_out = torch.nn.Linear(width, 1)

    def forward(self, xs: torch.Tensor, ys: torch.Tensor) -> torch.Tensor:
        labels = torch.nn.functional.pad(ys[..., None], (0, xs.shape[-1] - 1))
        tokens = torch.stack([xs, labels], dim=2).flatten(1, 2)
        return self._read_out(
            self._backbone(inputs_embeds=self._read_in(tokens)).last_hidden_state
        )[:, ::2, 0]


def sample(count: int, points: int, dims: int) -> tuple[torch.Tensor, torch.Tensor]:
    xs = torch.randn(count, points, dims)
    return xs, (xs @ torch.randn(count, dims, 1))[..., 0]


def _is_block_matrix(name: str, weight: torch.Tensor) -> bool:
    return ".h." in name and weight.ndim == 2


@torch.no_grad()
def _start_as_the_fast_recipe(model: Regressor, dims: int) -> None:
    tokens, width = model._backbone.wpe.weight.shape
    angles = torch.outer(
        torch.arange(tokens), math.pi * tokens ** -torch.linspace(0, 1, width // 2)
    )
    model._backbone.wpe.weight.copy_(0.5 * torch.cat([angles.sin(), angles.cos()], dim=1))
    model._read_in.weight.normal_(0, min(dims, 5) ** -0.5)
    model._read_out.weight.normal_(0, 0.3 * width**-0.5)
    for name, weight in model.named_parameters():
        if _is_block_matrix(name, weight):
            weight.normal_(0, (0.4 if "c_proj" in name else 1) * len(weight) ** -0.5)
            if "c_attn" in name:
                weight[:, : 2 * width] *= 0.3
        elif name.endswith("bias"):
            weight.zero_()


def make_step(
    model: Regressor, recipe: str, dims: int, points: int, steps: int
) -> Callable[[], None]:
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(model.parameters(), 1e-4)]
    schedules = []
    if recipe == "fast":
        _start_as_the_fast_recipe(model, dims)
        named = list(model.named_parameters())
        optimizers = [
            torch.optim.Muon([w for n, w in named if _is_block_matrix(n, w)], 0.01, weight_decay=0),
            torch.optim.Adam([w for n, w in named if not _is_block_matrix(n, w)], 0.003),
        ]
        schedules = [
            torch.optim.lr_scheduler.LambdaLR(
                one, lambda step: min(1, (step + 1) / 50) * min(1, 2 - 2 * step / steps)
            )
            for one in optimizers
        ]

    def step() -> None:
        xs, ys = sample(BATCH_SIZE, points, dims)
        model.zero_grad()
        ((model(xs, ys) - ys) ** 2).mean().backward()
        if recipe == "fast":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for part in (*optimizers, *schedules):
            part.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=["garg", "fast"], required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--target", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.manual_seed(flags.seed)
    model = Regressor(5, 11)
    (xs, ys) = sample(2048, 11, 5)
    step = make_step(model, flags.recipe, 5, 11, flags.steps)
    for done in range(1, flags.steps + 1):
        step()
        if done % 500 == 0 or done == flags.steps:
            with torch.no_grad():
                error = ((model(xs, ys) - ys)[:, 10] ** 2).mean().item() / 5
            if error <= flags.target:
                break
    print(json.dumps({"steps": done, "error": error}))


if __name__ == "__main__":
    main()
