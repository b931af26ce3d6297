import os

import jax
import numpy as np
import pytest

import iccl_jax as iccl


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Commands that tests start share compiled programs with each other, and leave the user's cache alone."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "compiled"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def small_runs(tmp_path_factory):
    """Two barely trained models that differ only in their seed."""
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    for seed, folder in enumerate(folders):
        shape = {"dims": 3, "points": 12, "positions": 20, "layers": 1, "width": 16}
        iccl.train(folder, iccl.TrainSettings(**shape, steps=10, batch_size=8, seed=seed))
    return folders
