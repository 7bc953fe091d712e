"""Data-parallel device placement and compilation: batches are sharded, and other arrays are replicated."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mcan_jax.runtime import settings

BATCH_AXIS = "batch"
SHARDED, REPLICATED = PartitionSpec(BATCH_AXIS), PartitionSpec()


@functools.cache
def get_mesh(*, local: bool = False) -> Mesh:
    """Returns a 1-D mesh of the devices of all processes, or of this process if `local` is set."""
    global_devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return Mesh(jax.local_devices() if local else global_devices, (BATCH_AXIS,))


def get_sharding(spec: PartitionSpec, *, local: bool = False) -> NamedSharding:
    return NamedSharding(get_mesh(local=local), spec)


def put_on_devices(arrays: Any, spec: PartitionSpec) -> Any:
    """Returns global arrays, from this process's shard of `arrays` (`SHARDED`) or its copy (`REPLICATED`)."""
    if jax.process_count() == 1:
        return jax.device_put(arrays, get_sharding(spec))
    return jax.make_array_from_process_local_data(get_sharding(spec), jax.device_get(arrays))


def replicate_locally(arrays: Any) -> Any:
    """Copies replicated or NumPy `arrays` to the devices of this process only."""

    def get_local_data(array: Array | np.ndarray) -> Array | np.ndarray:
        return array.addressable_data(0) if isinstance(array, Array) else array

    return jax.device_put(jax.tree.map(get_local_data, arrays), get_sharding(REPLICATED, local=True))


def jit(
    function: Callable[..., Any], *, single_threaded: bool = False, fast_compile: bool = False, **kwargs: Any
) -> Any:
    """Calls `jax.jit`, with compiler options for a CPU. Options that are set in XLA_FLAGS take precedence.

    Args:
        function: The function to compile.
        single_threaded: Disables intra-op parallelism, for functions that several threads call concurrently.
        fast_compile: Disables LLVM optimization, for functions that run too few times to amortize it.
        **kwargs: Passed to `jax.jit`.
    """
    if not is_cpu():
        return jax.jit(function, **kwargs)
    # This pass removes optimization barriers before fusion, which then recomputes arrays in each consumer.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    if single_threaded:
        options["xla_disable_hlo_passes"] += ",cpu-parallel-task-assigner"
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    if fast_compile:
        options["xla_backend_optimization_level"] = 0
    xla_flags = os.environ.get("XLA_FLAGS", "")
    compiler_options = {name: value for name, value in options.items() if name not in xla_flags}
    return jax.jit(function, compiler_options=compiler_options, **kwargs)


def get_platform() -> str:
    return jax.default_backend()


def is_cpu() -> bool:
    return get_platform() == "cpu"


def get_memory_limit() -> int | None:
    """Returns the bytes that JAX may allocate on one accelerator, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def has_native_bfloat16() -> bool:
    """Returns True on TPUs and on NVIDIA GPUs since Ampere. On most CPUs, XLA emulates bfloat16 in float32."""
    if settings.is_cpu_only():  # Config validation must not start JAX before the allocator is tuned.
        return False
    device = jax.devices()[0]
    major_capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (major_capability.isdigit() and int(major_capability) >= 8)


def describe_devices() -> str:
    """Returns a description for logs, such as "2 × cpu in 2 processes"."""
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    return f"{devices} in {jax.process_count()} processes" if jax.process_count() > 1 else devices
