"""Weight initializers that sample with NumPy, seeded by Flax's keys.

JAX's own initializers compile a sampler for every parameter shape, which takes about 30 s for a model.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

Initializer = Callable[..., Array]
NumpySampler = Callable[[np.random.Generator, Sequence[int]], np.ndarray]  # (rng, shape) -> array


def _sample(key_data: Array, *, sampler: NumpySampler, shape: Sequence[int]) -> np.ndarray:
    return sampler(np.random.default_rng(np.asarray(key_data)), shape).astype(np.float32)


def _sample_under_jit(key_data: Array, *, sampler: NumpySampler, shape: Sequence[int]) -> Array:
    callback = functools.partial(_sample, sampler=sampler, shape=shape)
    return jax.pure_callback(callback, jax.ShapeDtypeStruct(shape, np.float32), key_data)


def _sample_under_vmap(inputs: Sequence[Array], axes: Sequence[int], **kwargs: Any) -> tuple[Array, int]:
    samples = [_SAMPLE_PRIMITIVE.bind(key_data, **kwargs) for key_data in jnp.unstack(inputs[0], axis=axes[0])]
    return jnp.stack(samples), 0


# A primitive, because `pure_callback` compiles a program even outside jit, and that program is never cached.
_SAMPLE_PRIMITIVE = Primitive("numpy_sample")
_SAMPLE_PRIMITIVE.def_impl(_sample)
_SAMPLE_PRIMITIVE.def_abstract_eval(lambda key_data, *, sampler, shape: jax.core.ShapedArray(shape, np.float32))
mlir.register_lowering(
    _SAMPLE_PRIMITIVE, mlir.lower_fun(_sample_under_jit, multiple_results=False), cacheable=False
)
batching.primitive_batchers[_SAMPLE_PRIMITIVE] = _sample_under_vmap


def uses_numpy_initializers(jaxpr: Jaxpr) -> bool:
    """Returns whether `jaxpr` calls an initializer of this module, in which case it is faster without jit."""
    return any(equation.primitive is _SAMPLE_PRIMITIVE for equation in jaxpr.eqns)


def _make_initializer(sampler: NumpySampler) -> Initializer:
    def init(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
        return _SAMPLE_PRIMITIVE.bind(jax.random.key_data(key), sampler=sampler, shape=tuple(shape)).astype(
            dtype
        )

    return init


def he_normal_fan_out(*, groups: int = 1) -> Initializer:
    """Returns an N(0, 2 / fan) initializer of kernels [*spatial, in, out]: fan = Π spatial × out / `groups`."""
    return _make_initializer(
        lambda rng, shape: rng.normal(0, math.sqrt(2 * groups / math.prod([*shape[:-2], shape[-1]])), shape)
    )


def normal(stddev: float) -> Initializer:
    """Returns an N(0, `stddev`²) initializer."""
    return _make_initializer(lambda rng, shape: rng.normal(0, stddev, shape))


def uniform(*, fan: int) -> Initializer:
    """Returns an initializer that is uniform in ±1 / √`fan`, which is PyTorch's default."""
    return _make_initializer(lambda rng, shape: rng.uniform(-1, 1, shape) / math.sqrt(fan))
