import os
import subprocess
import sys

import pytest

from mcan_jax.runtime import settings

CONFIGURE_SCRIPT = """
import sys
from mcan_jax.models import registry
from mcan_jax.runtime import settings
settings.MAX_COMPILATION_CACHE_BYTES, settings.CPU_COUNT = 250, 5
settings.configure()
assert "jax" not in sys.modules
"""
COUNT_XLA_THREADS_SCRIPT = """
import pathlib, jax
jax.devices()
print(sum("XLAEigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def write_entries(directory, names):
    """Writes 100-byte files, from the least to the most recently used."""
    directory.mkdir(exist_ok=True)
    for timestamp, name in enumerate(names, start=1):
        (directory / name).write_bytes(bytes(100))
        os.utime(directory / name, (timestamp, timestamp))


def run_script(script, cache_home, **variables):
    unset = ("JAX_COMPILATION_CACHE_DIR", "PJRT_NPROC", "NPROC")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"XDG_CACHE_HOME": str(cache_home), **variables}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_prune_cache_deletes_least_recently_used_files(tmp_path):
    write_entries(tmp_path, ["read", "oldest", "old", "new"])
    os.utime(tmp_path / "read", (10, 1))
    settings.prune_cache([*tmp_path.iterdir(), tmp_path / "deleted_concurrently"], max_bytes=200)
    assert list_names(tmp_path) == ["new", "read"]


def test_configure_prunes_only_compiled_programs_in_default_cache(tmp_path):
    write_entries(tmp_path / "mcan-jax", ["other", "a-cache", "b-cache", "c-cache"])
    run_script(CONFIGURE_SCRIPT, tmp_path)
    assert list_names(tmp_path / "mcan-jax") == ["b-cache", "c-cache", "other"]


def test_configure_does_not_prune_user_defined_cache(tmp_path):
    write_entries(tmp_path / "custom", names := ["a-cache", "b-cache", "c-cache"])
    run_script(CONFIGURE_SCRIPT, tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "custom"))
    assert list_names(tmp_path / "custom") == names


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_xla_thread_pool_size_follows_usable_cpu_count(tmp_path):
    assert int(run_script(CONFIGURE_SCRIPT + COUNT_XLA_THREADS_SCRIPT, tmp_path, JAX_PLATFORMS="cpu")) == 5
