"""Dispatches an operation to its reference implementation, its CPU implementation or a caller's override."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax import lax

# A user context is thread-local, and is part of jit's cache key.
USE_CPU_IMPLEMENTATIONS = jax.make_user_context(default_value=False)
_OVERRIDES = jax.make_user_context(default_value=())


@contextlib.contextmanager
def replaced(forms: Mapping[Callable[..., Any], Callable[..., Any]]) -> Iterator[None]:
    """Overrides operations while tracing, for example to export a model.

    Args:
        forms: Maps each operation, which `make_replaceable` must have decorated, to its override.

    Example:
        >>> with ops.replaced({ops.gelu: jax.nn.relu}):
        ...     jaxpr = jax.make_jaxpr(model.apply)(variables, images)
    """
    with _OVERRIDES(tuple(forms.items())):
        yield


def make_replaceable[**Args, Output](operation: Callable[Args, Output]) -> Callable[Args, Output]:
    """Decorates `operation` so that `replaced` can override it."""

    @functools.wraps(operation)
    def dispatch(*args: Args.args, **kwargs: Args.kwargs) -> Output:
        implementation = dict(_OVERRIDES.value).get(dispatch, operation)
        return implementation(*args, **kwargs)

    return dispatch


def with_cpu_implementation[**Args, Output](
    cpu_implementation: Callable[..., Output],
) -> Callable[[Callable[Args, Output]], Callable[Args, Output]]:
    """Decorates a reference implementation so that `forms_for("cpu")` runs `cpu_implementation` instead."""

    def decorator(reference: Callable[Args, Output]) -> Callable[Args, Output]:
        @functools.wraps(reference)
        def dispatch(*args: Args.args, **kwargs: Args.kwargs) -> Output:
            implementation = cpu_implementation if USE_CPU_IMPLEMENTATIONS.value else reference
            return implementation(*args, **kwargs)

        return make_replaceable(dispatch)

    return decorator


@with_cpu_implementation(lax.optimization_barrier)
def barrier[Arrays](arrays: Arrays) -> Arrays:
    """Returns `arrays`. On a CPU, XLA materializes them, instead of recomputing them in each consumer."""
    return arrays
