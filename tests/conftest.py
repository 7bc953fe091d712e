import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime before the package does.
if not os.environ.get("MCAN_TEST_ON_ACCELERATOR"):
    # Compilation dominates the suite's time, and the test arrays are too small to gain from optimization.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One cache for this process and its subprocesses, separate from the user's."""
    import jax

    directory = os.environ.get("MCAN_TEST_CACHE") or str(tmp_path_factory.mktemp("compiled"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = directory
    jax.config.update("jax_compilation_cache_dir", directory)


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """A separate TFDS data directory for each test."""
    import tensorflow_datasets as tfds

    directory = tmp_path / "tfds"
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(directory))
    monkeypatch.setenv("TFDS_DATA_DIR", str(directory))
    return directory


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    """Lets a test call cli.main in a temporary working directory, without process-wide settings."""
    from mcan_jax.runtime import settings

    monkeypatch.setattr(settings, "configure", lambda **_: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def assets():
    """Real data and checkpoints, which the repository cannot hold. docs/development.md has the layout."""
    if not os.environ.get("MCAN_TEST_ASSETS"):
        pytest.skip("MCAN_TEST_ASSETS is not set")
    return Path(os.environ["MCAN_TEST_ASSETS"])
