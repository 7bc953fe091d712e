"""Selects the implementations of this package's operations, and of built-in Flax layers, for a platform."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn

from mcan_jax.ops.cpu.channels_last import flax_layers
from mcan_jax.ops.dispatch import USE_CPU_IMPLEMENTATIONS


@contextlib.contextmanager
def forms_for(platform: str) -> Iterator[None]:
    """Selects the implementations for `platform` while operations are traced inside this context.

    The CPU implementations match the reference values and gradients up to rounding. They support `jax.grad`,
    but not `jax.jvp`. Differentiate inside the context too.

    Args:
        platform: A name as returned by `jax.default_backend()`. "cpu" selects the CPU implementations. Any
            other name selects the reference implementations, which are also the default outside this context.

    Returns:
        A context manager or decorator. It affects only the thread that enters it.

    Example:
        >>> with ops.forms_for(jax.default_backend()):
        ...     gradients = jax.jit(jax.grad(loss))(params)
    """
    with USE_CPU_IMPLEMENTATIONS(platform == "cpu"), nn.intercept_methods(_intercept_on_cpu):
        yield


def _intercept_on_cpu(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
    if USE_CPU_IMPLEMENTATIONS.value:
        return flax_layers.intercept_layer(method, args, kwargs, context)
    return method(*args, **kwargs)
