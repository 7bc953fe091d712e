"""Runs any model with JAX, on this process's devices."""

import functools
import json
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from mcan_jax import ops, user_code
from mcan_jax.config.building import build_model
from mcan_jax.config.fields import get_model_references
from mcan_jax.data.preprocess import preprocess_images
from mcan_jax.inference.tta import Logits, predict_with_tta
from mcan_jax.models.interface import Variables, compute_logits_and_slopes
from mcan_jax.runtime import devices
from mcan_jax.storage.model_file import TrainedModel

# A CPU device takes one image at a time instead, so that its feature maps fit in the cache.
BATCH_SIZE_PER_ACCELERATOR = 16


class JaxEngine:
    def __init__(self, trained: TrainedModel, *, batched: bool) -> None:
        device_batch_size = BATCH_SIZE_PER_ACCELERATOR if batched and not devices.is_cpu() else 1
        self.batch_size = jax.local_device_count() * device_batch_size
        self._variables = devices.replicate_locally(trained.variables)
        self._forward = _jit_forward(_ForwardSpec(trained), trained.config.predict.flips)

    def __call__(self, pixels: np.ndarray, click_maps: np.ndarray | None = None) -> Logits:
        # Padding a partial batch avoids a recompilation.
        padding = ((0, self.batch_size - len(pixels)), (0, 0), (0, 0), (0, 0))
        inputs = jax.tree.map(lambda batch: np.pad(batch, padding), (pixels, click_maps))
        views, slopes = jax.device_get(self._forward(self._variables, inputs))
        return Logits(views[: len(pixels)], slopes[: len(pixels)])


class _ForwardSpec:
    """The cache key of a jitted forward pass. It is equal for models that differ only in their weights."""

    def __init__(self, trained: TrainedModel) -> None:
        config = trained.config
        self.model, self.preprocess_config = build_model(config), config.preprocess
        # In a notebook, a model's code can change while its name stays the same.
        code_digests = tuple(map(user_code.compute_code_digest, get_model_references(config)))
        options = json.dumps([config.model.to_dict(), config.preprocess.to_dict()])
        self._key = (type(self.model), code_digests, options)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ForwardSpec) and self._key == other._key


@functools.lru_cache(maxsize=16)
def _jit_forward(spec: _ForwardSpec, flips: bool) -> Callable[..., Logits]:
    @ops.forms_for(devices.get_platform())
    def forward(variables: Variables, inputs: tuple[Array, Array | None]) -> Logits:
        pixels, click_maps = inputs
        optional_inputs = {} if click_maps is None else {"click_maps": click_maps}
        apply_model = functools.partial(compute_logits_and_slopes, spec.model, variables, **optional_inputs)
        images = preprocess_images(pixels, spec.preprocess_config)
        return predict_with_tta(apply_model, images, flips=flips and click_maps is None)

    replicated, sharded = (
        devices.get_sharding(layout, local=True) for layout in (devices.REPLICATED, devices.SHARDED)
    )
    return devices.jit(forward, single_threaded=True, in_shardings=(replicated, sharded), out_shardings=sharded)
