import subprocess
import sys

import pytest

import mcan_jax
from mcan_jax.runtime import allocator, execution
from mcan_jax.training import planning

pytestmark = pytest.mark.skipif(not allocator.GLIBC, reason="only glibc is tuned")

FREE_MEMORY_SCRIPT = """
from mcan_jax.runtime import allocator
start = allocator._get_resident_bytes()
with allocator.retain_freed_memory_temporarily():
    bytearray(10**8)
    print(allocator._get_resident_bytes() - start)
bytearray(10**8)
print(allocator._get_resident_bytes() - start)
"""

REPORT_TUNING_SCRIPT = """
import sys
from jax._src import xla_bridge
from mcan_jax import cli
from mcan_jax.runtime import allocator
allocator.retain_freed_memory = lambda: sys.exit(f"JAX has started: {xla_bridge.backends_are_initialized()}")
cli.main()
"""


def test_freed_memory_is_retained_only_inside_context():
    during, after = map(int, subprocess.check_output([sys.executable, "-c", FREE_MEMORY_SCRIPT]).split())
    assert during > 90e6 and after < 10e6


def test_heap_monitor_releases_after_compilation_and_once_per_rss_jump(monkeypatch):
    released = []
    monkeypatch.setattr(allocator.GLIBC, "malloc_trim", lambda _: released.append(gigabytes))
    monkeypatch.setattr(allocator, "_get_resident_bytes", lambda: gigabytes * allocator.GIGABYTE)
    monitor = allocator.HeapMonitor()
    for gigabytes in (8, 6, 7, 11, 11, 11):  # noqa: B007
        monitor.release_if_grown()
    assert released == [8, 11]


@pytest.mark.parametrize(
    "recipe, batch_size, cpu_count, is_tuned",
    [
        ("mcan", 8, 2, False),
        ("mcan", 7, 2, True),
        ("mcan_paper", 8, 2, True),
        ("mcan_paper", 8, 8, False),
        ("unet", 8, 8, True),
    ],
)
def test_training_tunes_allocator_only_for_large_buffers(monkeypatch, recipe, batch_size, cpu_count, is_tuned):
    monkeypatch.setattr(execution, "CPU_COUNT", cpu_count)
    config = mcan_jax.get_config(recipe, {"train.batch_size": batch_size})
    assert planning.needs_tuned_allocator(config) == is_tuned


@pytest.mark.parametrize("recipe", ["lcaunet", "mcan_paper", "mobile_unet"])
def test_training_tunes_the_allocator_before_jax_starts(tmp_path, monkeypatch, recipe):
    """Threads that start earlier get their own malloc arenas, which unmap each freed large buffer."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [
        sys.executable,
        "-c",
        REPORT_TUNING_SCRIPT,
        f"--config={recipe}:synthetic",
        f"--workdir={tmp_path}",
    ]
    assert "JAX has started: False" in subprocess.run(command, capture_output=True, text=True).stderr
