"""Runs a batch as micro-batches: sequentially by gradient accumulation, and on a CPU also in worker threads.

Gradient accumulation bounds memory. Each worker thread runs its own micro-batch on one core, which is faster
than intra-op parallelism if the model's operations are small.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from lesion_io.errors import UserError
from lesion_io.parallel import CPU_COUNT
from mcan_jax.runtime import allocator, devices


class MicroBatchPlan(NamedTuple):
    accumulation_steps: int = 1
    thread_count: int = 1  # The number of concurrent micro-batches in each accumulation step.


def check_batch_size(batch_size: int) -> None:
    """Raises a `UserError` unless `batch_size` is a multiple of the device count."""
    device_count = jax.device_count()
    if batch_size % device_count:
        raise UserError(
            f"train.batch_size={batch_size} is not divisible by the device count, {device_count}. "
            f"Set it to a multiple of {device_count}, or make fewer devices visible."
        )


def plan_micro_batches(
    batch_size: int, *, max_device_batch_size: int, ghost_batch_size: int = 0, allow_threads: bool = False
) -> MicroBatchPlan:
    """Splits each device's shard of a batch into micro-batches of equal size.

    Args:
        batch_size: The global batch size.
        max_device_batch_size: The maximum number of images that fit in a device's memory.
        ghost_batch_size: If nonzero, the maximum micro-batch size. Worker threads run several concurrently.
        allow_threads: Whether micro-batches may be split further, to give one to each CPU core.
    """
    shard_size = batch_size // jax.device_count()
    max_threads = CPU_COUNT if jax.device_count() == 1 and devices.is_cpu() else 1
    if ghost_batch_size:
        size = _find_largest_divisor(shard_size, limit=min(ghost_batch_size, max_device_batch_size))
        max_threads = min(max_threads, max_device_batch_size // size)
        thread_count = _find_largest_divisor(shard_size // size, limit=max_threads)
        return MicroBatchPlan(shard_size // size // thread_count, thread_count)
    size = _find_largest_divisor(shard_size, limit=max_device_batch_size)
    thread_count = _find_largest_divisor(size, limit=max_threads) if allow_threads else 1
    return MicroBatchPlan(shard_size // size, thread_count)


def get_max_thread_count(batch_size: int) -> int:
    """Returns the most threads that `plan_micro_batches` can use on one CPU device, without starting JAX."""
    return _find_largest_divisor(batch_size, limit=CPU_COUNT)


def _find_largest_divisor(number: int, *, limit: int) -> int:
    return max(divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0)


class MicroBatchExecutor:
    """Compiles the functions of a training step for the available devices, and runs its micro-batches."""

    def __init__(self, plan: MicroBatchPlan) -> None:
        self.platform = devices.get_platform()
        self.micro_batch_count = plan.accumulation_steps * plan.thread_count
        self._thread_count = plan.thread_count
        self._thread_pool = ThreadPoolExecutor(plan.thread_count)
        self._heap_monitor = allocator.HeapMonitor()
        self._sum_trees = self.jit(_sum_trees, donate_argnums=0)

    def jit(self, function: Callable[..., Any], **kwargs: Any) -> Callable[..., Any]:
        """Compiles `function`, with outputs that are replicated on every device."""
        return devices.jit(function, out_shardings=devices.get_sharding(devices.REPLICATED), **kwargs)

    def jit_sharded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles `function`, with outputs that are sharded along their first axis."""
        return devices.jit(function, out_shardings=devices.get_sharding(devices.SHARDED))

    def compile_async(self, function: Any, *args: Any) -> None:
        """Compiles the jitted `function` in a background thread on a CPU, where compilation leaves cores idle.

        Its first call reuses the executable, or waits for it. `args` may be `jax.ShapeDtypeStruct`s.
        """
        if self.platform == "cpu":
            threading.Thread(target=lambda: function.lower(*args).compile()).start()

    def sum_over_micro_batches(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Turns `function(state, micro_batch)` into `f(state, micro_batches)`, which sums its results.

        The loop is in Python, because gradients inside `lax.scan` are several times slower on a CPU.
        """
        compiled = self.jit(function, single_threaded=self._thread_count > 1)

        def accumulate(state: Any, micro_batches: Sequence[Any]) -> Any:
            partial_sums: list[Any] = []
            for concurrent_batches in itertools.batched(micro_batches, self._thread_count, strict=False):
                partial_sums += self._run_concurrently(functools.partial(compiled, state), concurrent_batches)
                if len(partial_sums) > 1:
                    partial_sums = [self._sum_trees(*partial_sums)]
            return partial_sums[0]

        return accumulate

    def _run_concurrently(self, function: Callable[[Any], Any], micro_batches: Sequence[Any]) -> list[Any]:
        if self.platform != "cpu":  # An accelerator queues its work, so the host does not need to block.
            return list(map(function, micro_batches))
        # Without blocking, a CPU would run all accumulation steps at once, and hold all their activations.
        results = list(
            self._thread_pool.map(lambda batch: jax.block_until_ready(function(batch)), micro_batches)
        )
        self._heap_monitor.release_if_grown()
        return results


def _sum_trees(*trees: Any) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)
