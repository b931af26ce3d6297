"""Markov chains, learned in context (Edelman et al. 2024); and several chains in one prompt."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import xarray as xr
from jax import Array

import iccl_jax as iccl

STATES = 3
BLOCK = 24


def walk(key: Array, chain_of_point: Array) -> tuple[Array, Array]:
    """An input is the present state, and its label the next one.

    Each chain's rows are Dirichlet(1).
    """
    chain_key, first_key, step_key = jax.random.split(key, 3)
    points = len(chain_of_point)
    odds = jax.random.exponential(chain_key, (points, STATES, STATES))[chain_of_point]
    # The next state from each possible present one.
    moves = jax.random.categorical(step_key, jnp.log(odds))
    first = jax.random.randint(first_key, (), 0, STATES)
    _, labels = jax.lax.scan(lambda state, move: (move[state], move[state]), first, moves)
    return jax.nn.one_hot(jnp.append(first, labels[:-1]), STATES), labels


def one_chain(key: Array, points: int) -> tuple[Array, Array]:
    return walk(key, jnp.zeros(points, int))


def changing_chains(key: Array, points: int) -> tuple[Array, Array]:
    change_key, walk_key = jax.random.split(key)
    changes = jax.random.bernoulli(change_key, 1 / BLOCK, (points,))
    return walk(walk_key, jnp.cumsum(changes) - changes[0])


def first_second_first(key: Array, points: int) -> tuple[Array, Array]:
    return walk(key, jnp.arange(points) // BLOCK % 2)


def bayes(xs: Array, ys: Array) -> Array:
    """For one chain: state j follows state i with the chance (n_ij + 1) / (n_i + K)."""
    moves = xs[..., None] * jax.nn.one_hot(ys, STATES)[..., None, :]
    earlier = jnp.cumsum(moves, axis=1) - moves
    return jnp.log(jnp.einsum("bpi,bpij->bpj", xs, earlier) + 1)


TRAINING = iccl.TrainSettings(
    classes=STATES,
    points=2 * BLOCK + 1,
    network="llama",
    tokens="paired",
    layers=2,
    width=32,
    steps=3000,
    batch_size=32,
)


def run(
    out: Path,
    training: iccl.TrainSettings = TRAINING,
    seeds: Sequence[int] = range(5),
    num_prompts: int = 8192,
) -> tuple[xr.Dataset, dict]:
    """Returns the errors on one chain and on a chain that returns after another, and the models."""
    models = {
        sampler.__name__: iccl.train_seeds(
            out / sampler.__name__, dataclasses.replace(training, sampler=sampler), seeds
        )
        for sampler in (one_chain, changing_chains)
    }
    measure = functools.partial(
        iccl.errors_by_position, points=2 * BLOCK + 1, num_prompts=num_prompts
    )
    errors = [
        measure({**models, "chain_bayes": bayes}, sampler=sampler)
        for sampler in (one_chain, first_second_first)
    ]
    return xr.concat(errors, "prompts").assign_coords(prompts=["one chain", "two chains"]), models
