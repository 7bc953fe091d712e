"""The usable CPU count, and an ordered thread-pool map. Pillow, NumPy and hashlib release the GIL."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath


def count_usable_cpus(root: Path = Path("/")) -> int:
    """Returns the size of the CPU affinity set, capped by any cgroup quota, which is rounded up.

    Args:
        root: The directory that contains `proc` and `sys`.
    """
    return min([os.process_cpu_count() or 1, *map(math.ceil, _read_cpu_quotas(root))])


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yields the quota, in CPUs, of each cgroup that limits this process: its own and their ancestors."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:  # Not Linux.
        return
    for membership in memberships:
        _, controllers, cgroup = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount, file_names = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may mount its own cgroup as the root, so that only the last ancestor exists.
        path = PurePosixPath(cgroup.lstrip("/"))
        for ancestor in (path, *path.parents):
            with contextlib.suppress(OSError, ValueError):  # "No limit" is "max" in v2, and -1 in v1.
                fields = " ".join((mount / ancestor / name).read_text() for name in file_names)
                quota, period = map(int, fields.split())
                if quota > 0:
                    yield quota / period


CPU_COUNT = count_usable_cpus()
DEFAULT_THREAD_COUNT = min(CPU_COUNT, 16)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, thread_count: int = DEFAULT_THREAD_COUNT
) -> Iterator[Result]:
    """Yields `function(item)` in order. The look-ahead is bounded, so memory does not grow with `items`."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=2 * thread_count)
