"""Devices and hosts."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from iccl_jax._src.base.checks import whole_number
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting


def _own_gpu_under_slurm() -> list[int] | None:
    """JAX sees to this only where it finds the cluster itself.

    A process that Slurm has bound to one GPU sees that one alone, and knows it as number 0.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if "SLURM_LOCALID" not in os.environ or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    return [0 if visible and "," not in visible else int(os.environ["SLURM_LOCALID"])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hosts:
    """How this process finds the others of its job."""

    distributed: bool = setting(
        False, help="Join the other hosts that Slurm, Open MPI or a TPU pod started."
    )
    coordinator: str | None = setting(
        None, help="Without a cluster manager: process 0's address, as host:port."
    )
    num_processes: int | None = setting(None, help="With `coordinator`: the number of processes.")
    process_id: int | None = setting(
        None, help="With `coordinator`: this process's number, from 0."
    )
    coordinator_bind_address: str | None = setting(
        None,
        help="The host:port on which process 0 listens. Default: `coordinator`; with "
        "`distributed`, everywhere.",
    )
    local_device_ids: tuple[int, ...] | None = setting(
        None,
        help="The GPUs of this machine that this process takes, such as 0,1. Default: all; under "
        "Slurm, one.",
    )

    def join(self) -> None:
        """Connects to the other hosts, if any. Must come before the first use of a device."""
        if (options := self._options()) is None:
            return
        # That service would catch SIGTERM and do nothing with it. The loops heed the signal
        # themselves.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(**options)
        except ValueError as error:
            raise InputError(
                f"`distributed` found no cluster ({error}). Give `coordinator`."
            ) from error

    def _options(self) -> dict[str, Any] | None:
        """Returns the checked arguments of `jax.distributed.initialize`, or None for a job of one
        process.
        """
        for name in ("coordinator", "coordinator_bind_address"):
            if (address := getattr(self, name)) is not None and not address.rpartition(":")[
                2
            ].isdigit():
                raise InputError(f"`{name}` must be host:port, but got {address!r}.")
        options: dict[str, Any] = {
            # Left alone, the coordinator would listen on every interface.
            "coordinator_bind_address": self.coordinator_bind_address or self.coordinator,
            "local_device_ids": self.local_device_ids
            and [whole_number("`local_device_ids`", number, 0) for number in self.local_device_ids],
        }
        manual = (self.coordinator, self.num_processes, self.process_id)
        if all(value is None for value in manual):
            if not self.distributed and any(options.values()):
                raise InputError(
                    "`local_device_ids` and `coordinator_bind_address` need `distributed` or "
                    "`coordinator`. To give a single process some of the GPUs, set "
                    "CUDA_VISIBLE_DEVICES."
                )
            return options if self.distributed else None
        if None in manual:
            raise InputError("Give `coordinator`, `num_processes` and `process_id` together.")
        count = whole_number("`num_processes`", self.num_processes)
        return options | {
            "coordinator_address": self.coordinator,
            "num_processes": count,
            "process_id": whole_number("`process_id`", self.process_id, 0, count - 1),
            "cluster_detection_method": "deactivate",
            "local_device_ids": options["local_device_ids"] or _own_gpu_under_slurm(),
        }


def sharding(*axes: bool) -> NamedSharding:
    """Splits the array axis marked True over every device.

    With no axes, every device holds a copy.
    """
    mesh = Mesh(np.array(jax.devices()), ("data",))
    return NamedSharding(mesh, PartitionSpec(*("data" if split else None for split in axes)))


def microbatches(rows: int, row_size: int, size: int) -> int:
    """Returns into how many equal parts to cut a batch so that each has about `size`; on an
    accelerator, one.

    Small parts stay in a CPU's caches, while it pays for a large scratch buffer's pages at every
    call.
    """
    if jax.default_backend() != "cpu":
        return 1
    counts = (count for count in range(1, rows + 1) if rows % count == 0)
    return min(counts, key=lambda count: abs(rows // count * row_size - size))


def is_lead_host() -> bool:
    return jax.process_index() == 0


def on_any_host(flag: bool) -> bool:
    """Returns whether `flag` is set on some host, after waiting for them all."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """All hosts leave this block at once, and all stop if one of them is refused in it."""
    try:
        yield
    except InputError:
        on_any_host(True)
        raise
    if on_any_host(False):
        raise InputError("Another process stopped the job; its message says why.")


@contextlib.contextmanager
def float64_on_host() -> Iterator[None]:
    """Small work in float64 runs on the CPU, because a TPU has no float64 factorisations.

    Where JAX_PLATFORMS leaves the CPU out, the default device has to do.
    """
    platforms = jax.config.jax_platforms  # type: ignore[attr-defined]
    with (
        jax.enable_x64(True),
        jax.default_device("cpu" if not platforms or "cpu" in platforms else None),
    ):
        yield


def keeping_digits_of(array: jax.Array) -> contextlib.AbstractContextManager[None]:
    """For work on what may have been made under `float64_on_host`."""
    return float64_on_host() if array.dtype == np.float64 else contextlib.nullcontext()
