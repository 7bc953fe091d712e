"""`model.dtype` for the models without a pretrained encoder, whose own tests cover it."""

import jax
import numpy as np
import pytest

from mcan_jax import ops
from mcan_jax.models import interface, registry
from tests.helpers.arrays import sample_normal

pytestmark = pytest.mark.slow
FIELDS_BY_MODEL = {"mcan": {}, "scsonet": {}, "malunet": {}, "ege_unet": {}, "attention_unet": {"width": 4}}


def test_every_built_in_model_has_a_dtype():
    assert all("dtype" in registry.get_model_defaults(name) for name in registry.MODELS)


@pytest.mark.parametrize("name", FIELDS_BY_MODEL)
def test_bfloat16_approximates_float32_with_float32_gradients(name):
    exact_model, model = (
        registry.get_model_class(name)(**FIELDS_BY_MODEL[name], dtype=dtype)
        for dtype in ("float32", "bfloat16")
    )
    variables, images = interface.init_variables(model, seed=0, image_size=32), sample_normal(2, 64, 64, 3)
    expected, actual = (
        jax.jit(interface.apply_eval, static_argnums=0)(each, variables, images)["mask"]
        for each in (exact_model, model)
    )
    assert actual.dtype == np.float32 and 0 < np.abs(actual - expected).mean() < 0.15 * np.std(expected)

    def compute_loss(params):
        keys = jax.random.split(jax.random.key(0), 2)
        return interface.apply_train(model, variables | {"params": params}, images, keys)[0]["mask"].sum()

    for platform in ("cpu", "cuda"):
        with ops.forms_for(platform):
            lowered = jax.jit(jax.grad(compute_loss)).lower(variables["params"])
        assert {leaf.dtype for leaf in jax.tree.leaves(lowered.out_info)} == {np.dtype(np.float32)}
    is_bfloat16 = [line.endswith("bf16>") for line in lowered.as_text().splitlines() if ".convolution" in line]
    assert np.mean(is_bfloat16) > 0.6  # Only gates on pooled features and the heads are float32.
