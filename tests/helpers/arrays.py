"""Seeded random arrays and variables, and approximate comparison of pytrees."""

import jax
import numpy as np

from mcan_jax.models.interface import get_variable_shapes


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def get_param_shapes(model, *, image_size):
    return get_variable_shapes(model, image_size=image_size)["params"]


def make_random_variables(module, *inputs, **kwargs):
    """Returns normally distributed variables, because default zeros and ones would hide a misapplied bias."""
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs, **kwargs))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: 0.2 * rng.standard_normal(leaf.shape, np.float32), shapes)


def make_random_params(module, *inputs, **kwargs):
    return make_random_variables(module, *inputs, **kwargs)["params"]


def count_elements(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def assert_close(actual, expected, tolerance=1e-4, floor=0.0):
    """Asserts that each leaf's error is at most `tolerance` × max(its largest expected magnitude, `floor`)."""

    def check_leaf(path, actual, expected):
        assert np.shape(actual) == np.shape(expected)
        atol = tolerance * max(np.abs(expected).max(), floor)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(check_leaf, actual, expected)
