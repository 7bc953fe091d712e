"""Grad-CAM (Selvaraju et al., ICCV 2017), with the sum of the positive logits as the target score."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax import ops
from mcan_jax.config.building import build_model
from mcan_jax.data.preprocess import preprocess_images
from mcan_jax.models import interface
from mcan_jax.models.interface import OutputMaps, Variables
from mcan_jax.runtime import devices
from mcan_jax.storage.model_file import TrainedModel


def create_grad_cam_fn(trained: TrainedModel) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Returns a function from one uint8 [size, size, 3] image to a heat map in [0, 1] for each model probe."""
    model = build_model(trained.config)
    if not interface.has_call_argument(model, "probe"):
        return lambda pixels: {}

    @ops.forms_for(devices.get_platform())
    def compute_heat_maps(variables: Variables, pixels: Array) -> OutputMaps:
        return compute_grad_cam(model, variables, preprocess_images(pixels, trained.config.preprocess))

    compiled_fn = devices.jit(compute_heat_maps, fast_compile=True)
    variables = devices.replicate_locally(trained.variables)

    def compute_normalized_heat_maps(pixels: np.ndarray) -> dict[str, np.ndarray]:
        heat_maps = jax.device_get(compiled_fn(variables, pixels[None]))
        return {name: heat_map[0] / (heat_map.max() or 1) for name, heat_map in heat_maps.items()}

    return compute_normalized_heat_maps


def compute_grad_cam(model: nn.Module, variables: Variables, images: Array) -> OutputMaps:
    """Returns relu(Σ_c w_c A_c) for each probed feature map A, where w_c is channel c's summed gradient."""

    def compute_score(offsets: OutputMaps) -> tuple[Array, OutputMaps]:
        feature_maps = {}

        def record_feature_map(name: str, x: Array, channel_axis: int) -> Array:
            feature_maps[name] = jnp.moveaxis(x, channel_axis, -1).astype(jnp.float32)
            return jnp.moveaxis(feature_maps[name] + offsets.get(name, 0), -1, channel_axis).astype(x.dtype)

        logits = interface.apply_eval(model, variables, images, probe=record_feature_map)["mask"]
        return jax.nn.relu(logits).sum(), feature_maps

    # The gradient with respect to a per-channel offset is that channel's gradient, summed over its pixels.
    _, shapes = jax.eval_shape(compute_score, {})
    offsets = {name: jnp.zeros(shape.shape[-1]) for name, shape in shapes.items()}
    weights, feature_maps = jax.grad(compute_score, has_aux=True)(offsets)
    return {name: jax.nn.relu(feature_maps[name] @ weights[name]) for name in feature_maps}
