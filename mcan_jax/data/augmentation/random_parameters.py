"""Named random numbers. Each depends only on the key and its name, so adding a name changes no other value."""

import zlib
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from mcan_jax import ops


def derive_key(key: Array, name: str) -> Array:
    return jax.random.fold_in(key, _hash_name(name))


class RandomParameters:
    """One uniform sample per name. They are sampled in one call, since each PRNG call compiles slowly."""

    def __init__(self, key: Array, names: Sequence[str]) -> None:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.array(list(map(_hash_name, names))))
        self._values = dict(zip(names, ops.barrier(jax.vmap(jax.random.uniform)(keys)), strict=True))

    def get_uniform(self, name: str, low: Array | float, high: Array | float) -> Array:
        return low + (high - low) * self._values[name]

    def get_symmetric(self, name: str, limit: Array | float) -> Array:
        return self.get_uniform(name, -limit, limit)

    def get_bernoulli(self, name: str, probability: float) -> Array:
        return self._values[name] < probability


def _hash_name(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))
