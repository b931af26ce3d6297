import os
import tempfile

import jax
import numpy as np
import pytest

import iccl_jax as iccl
from iccl_jax._src.cli.main import QUICK_COMPILATION


def pytest_configure(config):
    """Sets what the workers inherit. Compiling takes most of the tests' time, so they share what they compile."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache.name)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # XLA aborts on a flag that it does not know, and this one is gone from JAX 0.11.
    older_emitters = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION + older_emitters)
    # With a worker on each core, the threads of torch and BLAS would only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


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
