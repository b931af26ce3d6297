"""Each mixer against `transformers` on the same weights, and the chunked recurrence against its own
steps.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from transformers.models.llama import modeling_llama
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from iccl_jax._src.networks import recurrence
from iccl_jax._src.networks.architecture import Architecture, Precision
from iccl_jax._src.networks.stack import BLOCKS
from iccl_jax._src.networks.tokens import Tap

WIDTH = 16
HEADS = 2
STATE = 6
TOKENS = 55
SHAPE = Architecture(3, TOKENS, 1, HEADS, WIDTH, "llama", state_size=STATE)


def random_block(kind, rng, shape=SHAPE):
    structure, abstract = nnx.split(
        nnx.eval_shape(lambda: BLOCKS[kind](shape, Precision(), nnx.Rngs(0)))
    )
    params = jax.tree.map(
        lambda w: rng.normal(0, 0.4, w.shape).astype(np.float32), nnx.to_pure_dict(abstract)
    )
    return params, lambda part, stream: jax.jit(
        lambda p, s: part(nnx.merge(structure, p))(s, None, slice(None))
    )(params, stream)


def recorded(block, stream, probes, read):
    """Stands in for a mixer, and returns what that sows."""
    _, sown = nnx.capture(block.mixer, nnx.Intermediate)(stream, probes, read, Tap(records=True))
    return {name: values[0] for name, values in nnx.to_pure_dict(sown).items()}


def convolved(block, stream, probes, read):
    return jnp.split(
        block.mixer.convolution(block.mixer.mixer_in(stream), probes), block.mixer.cuts, axis=-1
    )


def before_the_norm(mixer, stream):
    """What the reference's recurrence puts out, as `[batch, tokens, heads, values]`."""
    seen = []
    mixer.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().numpy()))
    mixer(torch.tensor(stream))
    return seen[0].reshape(len(stream), TOKENS, HEADS, -1)


def assert_records_give(expected, sown, query, value, skip=0):
    value = value.reshape(expected.shape)
    np.testing.assert_allclose(
        np.einsum("bhqk,bkhv->bqhv", sown["attention"], value), expected, atol=2e-4
    )
    from_state = np.einsum("bthk,bthkv->bthv", query, sown["state"])
    np.testing.assert_allclose(from_state + skip * np.asarray(value), expected, atol=2e-4)


def load(module, weights):
    module.load_state_dict(
        {name: torch.tensor(np.ascontiguousarray(value)) for name, value in weights.items()}
    )
    return module.eval()


@pytest.fixture
def stream(rng):
    return rng.normal(size=(2, TOKENS, WIDTH)).astype(np.float32)


def test_llama(rng, stream):
    ours, run = random_block("llama", rng)
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_attention_heads": HEADS,
        "head_dim": STATE,
    }
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, attn_implementation="eager")
    matrices = {
        f"self_attn.{t}_proj": ours["mixer"][o]
        for t, o in zip("qkvo", ("query", "key", "value", "mixer_out"), strict=True)
    }
    matrices |= {
        "mlp.gate_proj": ours["mlp_gate"],
        "mlp.up_proj": ours["mlp_in"],
        "mlp.down_proj": ours["mlp_out"],
    }
    weights = {f"{name}.weight": own["kernel"].T for name, own in matrices.items()}
    weights |= {
        "input_layernorm.weight": ours["mixer_norm"]["scale"],
        "post_attention_layernorm.weight": ours["mlp_norm"]["scale"],
    }
    layer = load(modeling_llama.LlamaDecoderLayer(config, 0), weights)
    tensor = torch.tensor(stream)
    angles = modeling_llama.LlamaRotaryEmbedding(config)(tensor, torch.arange(TOKENS)[None])
    mask = torch.full((TOKENS, TOKENS), -torch.inf).triu(1)[None, None]
    expected = layer(tensor, attention_mask=mask, position_embeddings=angles)
    np.testing.assert_allclose(run(lambda block: block, stream), expected.detach(), atol=1e-4)
    _, attention = layer.self_attn(tensor, attention_mask=mask, position_embeddings=angles)
    sown = run(lambda block: functools.partial(recorded, block), stream)
    np.testing.assert_allclose(sown["attention"], attention.detach(), atol=1e-5)


def shared_weights(ours):
    return {
        "conv1d.weight": ours["convolution"]["taps"].T[:, None],
        "dt_bias": ours["step_size"]["bias"],
        "A_log": ours["log_decay_rate"],
        "norm.weight": ours["output_norm"]["scale"],
        "out_proj.weight": ours["mixer_out"]["kernel"].T,
    }


@pytest.mark.parametrize("variant", ["reference", "long_memory"])
def test_mamba2(rng, stream, variant):
    block, run = random_block("mamba2", rng, dataclasses.replace(SHAPE, variant=variant))
    ours = block["mixer"]
    sizes = {"hidden_size": WIDTH, "num_heads": HEADS, "state_size": STATE, "chunk_size": 16}
    joined = np.concatenate(
        [ours[name]["kernel"] for name in ("gate", "mixer_in", "step_size")], axis=1
    )
    weights = shared_weights(ours) | {"in_proj.weight": joined.T, "D": ours["skip"]}
    if variant == "reference":
        assert block.keys() == {"mixer", "mixer_norm"}
        sizes |= {"n_groups": 1, "head_dim": 2 * WIDTH // HEADS}
        weights["conv1d.bias"] = ours["convolution"]["bias"]
    else:
        sizes |= {
            "n_groups": HEADS,
            "head_dim": WIDTH // HEADS,
            "expand": 1,
            "use_conv_bias": False,
        }
    mixer = load(
        Mamba2Mixer(transformers.Mamba2Config(**sizes, layer_norm_epsilon=1e-6), 0), weights
    )
    np.testing.assert_allclose(
        run(lambda block: block.mixer, stream), mixer(torch.tensor(stream)).detach(), atol=1e-4
    )
    value, _, query = run(lambda block: functools.partial(convolved, block), stream)
    sown = run(lambda block: functools.partial(recorded, block), stream)
    query = query.reshape(2, TOKENS, -1, STATE)
    assert_records_give(before_the_norm(mixer, stream), sown, query, value, ours["skip"][:, None])


def test_gated_deltanet(rng, stream):
    block, run = random_block("gated_deltanet", rng)
    config = transformers.Qwen3NextConfig(
        hidden_size=WIDTH,
        linear_num_key_heads=HEADS,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=STATE,
        linear_value_head_dim=WIDTH // HEADS,
    )

    def by_head(*matrices):
        return (
            np.concatenate([matrix.reshape(WIDTH, HEADS, -1) for matrix in matrices], axis=-1)
            .reshape(WIDTH, -1)
            .T
        )

    ours = block["mixer"]
    parts = np.split(ours["mixer_in"]["kernel"], [HEADS * STATE, 2 * HEADS * STATE], axis=1)
    projections = {
        "in_proj_qkvz.weight": by_head(*parts, ours["gate"]["kernel"]),
        "in_proj_ba.weight": by_head(ours["write_rate"]["kernel"], ours["step_size"]["kernel"]),
    }
    mixer = load(Qwen3NextGatedDeltaNet(config, 0), shared_weights(ours) | projections)
    np.testing.assert_allclose(
        run(lambda block: block.mixer, stream), mixer(torch.tensor(stream)).detach(), atol=1e-4
    )
    query, _, value = run(lambda block: functools.partial(convolved, block), stream)
    sown = run(lambda block: functools.partial(recorded, block), stream)
    query = np.reshape(query, (2, TOKENS, HEADS, STATE))
    query = query / np.sqrt(STATE * (np.sum(query**2, axis=-1, keepdims=True) + 1e-6))
    assert_records_give(before_the_norm(mixer, stream), sown, query, value)


def step_by_step(steps):
    empty = jnp.zeros((*steps.key[:, 0].shape, steps.value.shape[-1]))
    return jax.lax.scan(
        recurrence.advance, empty, jax.tree.map(lambda part: part.swapaxes(0, 1), steps)
    )[1].swapaxes(0, 1)


@pytest.mark.parametrize("is_delta_rule", [False, True])
def test_chunks_equal_steps_with_their_gradients_at_any_decay(rng, is_delta_rule):
    def with_gradient(form):
        return jax.jit(
            lambda steps: (form(steps), jax.grad(lambda own: jnp.sum(jnp.sin(form(own))))(steps))
        )

    chunked = with_gradient(recurrence.outputs)
    stepped = with_gradient(step_by_step)
    query, key, value, gates = rng.normal(size=(4, 1, 101, 2, 3)).astype(np.float32)
    # The same key again and again is the hardest case for inverting within a chunk.
    key[:, 20:60] = key[:, 20:21]
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    rate = 1 / (1 + np.exp(-3 * gates[..., 1:2])) if is_delta_rule else None
    for scale in (0, 1e-7, 0.3, 1e4):
        steps = recurrence.Steps(query, key, value, -scale * np.abs(gates[..., :1]), rate)
        for found, expected in zip(
            jax.tree.leaves(chunked(steps)), jax.tree.leaves(stepped(steps)), strict=True
        ):
            np.testing.assert_allclose(
                found, expected, atol=1e-4 * max(1, np.abs(expected).max()), equal_nan=False
            )
