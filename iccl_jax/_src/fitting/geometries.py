"""Task weights to fit a predictor on, and others to check it on. All have norms of about 1."""

import numpy as np


def _unit(weights: np.ndarray) -> np.ndarray:
    return weights / np.linalg.norm(weights, axis=-1, keepdims=True)


def rotated(generator: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """Turns each `[T, d]` sequence at random, keeping its inner products."""
    coordinates = np.linalg.qr(weights.swapaxes(-1, -2)).R.swapaxes(-1, -2)
    basis, triangle = np.linalg.qr(
        generator.normal(size=(*weights.shape[:-2], weights.shape[-1], coordinates.shape[-1]))
    )
    return coordinates @ (
        basis * np.sign(np.einsum("...ii->...i", triangle))[..., None, :]
    ).swapaxes(-1, -2)


def varied_weights(
    generator: np.random.Generator, count: int, num_tasks: int, dims: int
) -> np.ndarray:
    """Returns sequences with all kinds of angles: in subspaces of few or many dimensions, and round
    a shared mean.

    Half have equal norms, which alone could not tell a constant from a diagonal, and half have
    Gaussian ones.
    """
    ranks = generator.choice([2, 2, 3, num_tasks, dims], count)
    draws = generator.normal(size=(count, num_tasks + 1, dims)) * (
        np.arange(dims) < ranks[:, None, None]
    )
    pull = generator.choice([0, 0, 0.5, 1, 2, 4], (count, 1, 1))
    lengths = np.sqrt(generator.chisquare(dims, (count, num_tasks, 1)) / dims)
    lengths[::2] = 1
    return rotated(generator, lengths * _unit(draws[:, 1:] + pull * draws[:, :1]))


def held_out_geometries(generator: np.random.Generator, num_tasks: int, dims: int) -> np.ndarray:
    """Returns ten sequences of unit tasks: eight regular ones in a plane, and two of independent
    draws.
    """
    index = np.arange(num_tasks)
    degrees = [
        15 * index,
        45 * index,
        100 * index,
        60 * (index % 2),
        90 * (index % 2),
        180 * (index % 2),
        120 * (index > 0),
        150 * (index == num_tasks - 1),
    ]
    turns = np.radians(degrees)
    plane = np.pad(np.stack([np.cos(turns), np.sin(turns)], axis=-1), ((0, 0), (0, 0), (0, dims)))[
        ..., :dims
    ]
    return rotated(
        generator, _unit(np.concatenate([plane, generator.normal(size=(2, num_tasks, dims))]))
    )
