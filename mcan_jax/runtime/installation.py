"""Tells the full install from that of requirements-inference.txt, and reports what the latter lacks."""

import contextlib
import importlib.util
from collections.abc import Iterator

INSTALL_REMEDY = "In a clone of mcan-jax, run: pip install -r requirements.txt"


def has_full_install() -> bool:
    """Returns whether JAX and TFDS are installed, without importing them."""
    return all(map(importlib.util.find_spec, ("jax", "tensorflow_datasets")))


def require_full_install(purpose: str) -> None:
    """Raises UserError without the full install. `purpose` is the subject of the message."""
    if not has_full_install():
        raise _create_error(purpose, "JAX and TFDS")


@contextlib.contextmanager
def explain_missing_packages() -> Iterator[None]:
    """Without the full install, converts ModuleNotFoundError to a UserError that names that install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if has_full_install():
            raise
        raise _create_error("This", str(error.name)) from None


def _create_error(purpose: str, packages: str) -> Exception:
    from lesion_io.errors import UserError  # It imports Pillow, which `import mcan_jax` must not.

    return UserError(f"{purpose} needs the full install, with {packages}. {INSTALL_REMEDY}")
