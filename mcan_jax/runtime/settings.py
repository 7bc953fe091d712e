"""Process-wide settings, which the command line applies at startup. Importing the package applies none.

This module must not import JAX.
"""

import contextlib
import errno
import functools
import gc
import importlib.util
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lesion_io.parallel import CPU_COUNT
from mcan_jax.runtime import allocator, installation

MAX_COMPILATION_CACHE_BYTES = 2**30
UNUSED_GPU_WARNING = (
    "This machine seems to have a GPU, but JAX cannot use it, and falls back to the CPU. In a clone, run "
    'pip install ".[cuda]", or ".[cuda12]" for a driver older than 580. To select the CPU, set '
    "JAX_PLATFORMS=cpu. JAX reported: %s"
)
log = logging.getLogger(__name__)


def configure(*, tune_allocator: bool = True) -> None:
    """Configures caches, thread pools, the allocator and logging. Call it before importing JAX.

    Environment variables that are already set take precedence.

    Args:
        tune_allocator: Whether to call `allocator.retain_freed_memory` if there is no accelerator.
    """
    _configure_compilation_cache()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Other processes may use the same GPU.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # XLA sizes its thread pools by the CPU affinity, which ignores a container's CPU quota.
    os.environ.setdefault("PJRT_NPROC", os.environ.get("NPROC") or str(CPU_COUNT))
    if tune_allocator and is_cpu_only():
        allocator.retain_freed_memory()
    sys.path.append(str(Path.cwd()))  # So that a config can reference a module in the working directory.
    gc.set_threshold(100_000)  # Importing and tracing create millions of objects, but few reference cycles.

    warnings.filterwarnings("ignore", module=r"PIL\.")  # About metadata, and sizes below our own pixel limit.
    warnings.filterwarnings("ignore", "Glyph .* missing from")  # Matplotlib's font lacks some scripts.
    warnings.showwarning = functools.partial(_handle_warning, warnings.showwarning)
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs tracebacks of the errors that it raises.
    sys.unraisablehook = _handle_unraisable_exception
    for package in ("mcan_jax", "tfds_isic", "lesion_io"):
        logging.getLogger(package).setLevel(logging.INFO)
    backend_logger = logging.getLogger("jax._src.xla_bridge")
    backend_logger.setLevel(logging.WARNING)
    backend_logger.addFilter(_replace_unused_gpu_warning)


def _configure_compilation_cache() -> None:
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mcan-jax")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(default_directory))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # JAX's own size limit locks and scans the directory at every write, so prune once per process instead.
    # A directory that the user chose may hold the entries of other programs.
    if get_cache_directory() == default_directory:
        prune_cache(default_directory.glob("*-cache"), max_bytes=MAX_COMPILATION_CACHE_BYTES)


def get_cache_directory() -> Path | None:
    """Returns the directory of JAX's compilation cache, or None if it is unset or a URL."""
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    return Path(directory) if directory and "://" not in directory else None


def prune_cache(files: Iterable[Path], *, max_bytes: int) -> None:
    """Deletes the least recently read or written of `files` until the rest total at most `max_bytes`."""
    entries = []
    for path in files:
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            stat = path.stat()
            entries.append((max(stat.st_atime, stat.st_mtime), stat.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            with contextlib.suppress(OSError):  # The cache may also be read-only.
                path.unlink()


@contextlib.contextmanager
def tune_allocator_for_training() -> Iterator[None]:
    """Tunes the allocator like `configure`, inside the context only. CPU steps run about 1.5 times as fast."""
    with allocator.retain_freed_memory_temporarily() if is_cpu_only() else contextlib.nullcontext():
        yield


def is_cpu_only() -> bool:
    """Returns whether JAX will have no accelerator, without the cost of importing or starting it."""
    if not installation.has_full_install():
        return True
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms == "cpu"
    return not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def _replace_unused_gpu_warning(record: logging.LogRecord) -> bool:
    if "GPU may be present" not in record.getMessage():
        return True
    log.warning(UNUSED_GPU_WARNING, record.getMessage())
    return False


def _handle_warning(show_warning: Callable[..., None], warning: Warning | str, *args: Any) -> None:
    """Deletes the compilation cache entries that JAX reports as corrupt, and shows all other warnings.

    A kill or a full disk can truncate an entry. JAX never replaces it, so it would recompile at every start.
    """
    match = re.match(r"Error (?:reading|writing) persistent compilation cache entry for '(\w+)'", str(warning))
    if not match:
        return show_warning(warning, *args)
    with contextlib.suppress(OSError):
        for entry in Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob(f"{match[1]}-*"):
            entry.unlink()


def _handle_unraisable_exception(unraisable: Any) -> None:
    """Hides the cleanup errors that Orbax and log writers raise after a corrupt checkpoint or a full disk."""
    error = unraisable.exc_value
    if str(error) != "Event loop is closed" and getattr(error, "errno", None) != errno.ENOSPC:
        sys.__unraisablehook__(unraisable)
