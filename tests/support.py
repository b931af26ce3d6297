"""Independent routes and checks that several test files share."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np

from iccl_jax._src.commands.main import main

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "iccl_jax"]


def random_covariance(rng, dims):
    factor = rng.normal(size=(dims, dims))
    return factor @ factor.T / dims + 0.5 * np.eye(dims)


def normal_quadrature(count, order=3):
    """Nodes and weights that integrate polynomials of degree 2 order - 1 in each of `count` normals
    exactly.
    """
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    index = np.array(list(itertools.product(range(order), repeat=count)))
    return nodes[index], np.prod(weights[index] / weights.sum(), axis=1)


def assert_within_errors(measured, standard_error, expected, sigmas=5, slack=1e-5):
    gap = np.abs(np.asarray(measured) - np.asarray(expected))
    allowed = sigmas * np.asarray(standard_error) + slack
    assert np.all(gap <= allowed), (
        f"measured {np.asarray(measured)} ± {np.asarray(standard_error)}, expected {expected}"
    )


def assert_mean(samples, expected, sigmas=5):
    samples = np.asarray(samples, float)
    assert_within_errors(
        samples.mean(axis=0), samples.std(axis=0) / np.sqrt(len(samples)), expected, sigmas
    )


def iccl_command(*arguments):
    """Runs a command in this process, and returns its exit status."""
    return main([str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    """Returns the message of a command that must exit 2."""
    capsys.readouterr()
    assert iccl_command(*arguments) == 2
    return capsys.readouterr().err


def start(*arguments, devices=1, quickly=False, **options):
    """Starts a command in its own process.

    Tests of equality to the bit need it compiled as users get it.
    """
    environment = os.environ | {
        "XLA_FLAGS": (
            f"--xla_force_host_platform_device_count={devices} {os.environ['XLA_FLAGS'] * quickly}"
        ),
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": str(int(quickly)),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=environment, **pipes, **options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_on_two_hosts(*arguments, **options):
    address = free_address()
    hosts = [
        start(
            *arguments,
            f"--coordinator={address}",
            "--num_processes=2",
            f"--process_id={n}",
            **options,
        )
        for n in range(2)
    ]
    try:
        return [finish(host) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


def write_haystack(folder, queries):
    """Two made-up tasks in the layout of Task Haystack."""
    for name in "ab":
        (folder / name).mkdir(parents=True)
        config = {"options": ["even", "odd"], "instruction": f"Sort {name}."}
        config["demonstration_prompt"] = "Number: {number}\nKind: {label}"
        (folder / name / "config.json").write_text(json.dumps(config))
        numbers = {f"train_{draw}": range(100 + 10 * draw, 104 + 10 * draw) for draw in range(5)}
        for stem, own in (numbers | {"test": range(queries)}).items():
            rows = ({"number": f"{name} {n}", "label": config["options"][n % 2]} for n in own)
            (folder / name / f"{stem}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@contextlib.contextmanager
def serving(*command):
    """Starts a real server on the loopback, and yields its address once it is healthy."""
    address = free_address()
    command = [*map(str, command), "--host", "127.0.0.1", "--port", address.partition(":")[2]]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(1500):
                assert process.poll() is None
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://{address}/health").close()
                    break
                time.sleep(0.2)
            yield f"http://{address}/v1"
        finally:
            process.kill()
