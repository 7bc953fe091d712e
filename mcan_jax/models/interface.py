"""The calling convention of models, which is all that training, evaluation and prediction depend on.

A model is any linen module whose `__call__(images, train)` takes images [batch, height, width, 3] and returns
logits, [batch, height, width] or [batch, height, width, 1]. Optionally, it may:

- return a dict of outputs, with the logits under "mask";
- define `auxiliary_weights`, the loss weight of each other output that deep supervision trains as a mask;
- define `check_size(height, width)`, which raises an error for unsupported image sizes;
- take `probe`, and pass it the feature maps for which the report should show Grad-CAM heat maps;
- take `keys`, one PRNG key per image, so that its random numbers do not depend on the micro-batch size;
- take `click_maps`, [batch, height, width, CLICK_MAP_CHANNELS] or None, and have a field `clicks` that is true.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import partial_eval

from lesion_io.errors import UserError
from mcan_jax.models.initializers import uses_numpy_initializers

Params = dict[str, Any]  # Keyed by top-level submodule name.
Variables = dict[str, Any]  # Flax collections: "params", and any others, such as "batch_stats".
OutputMaps = dict[str, Array]  # Keyed by output name. Each array has a leading batch axis.
Probe = Callable[[str, Array, int], Array]  # (display name, feature map, channel axis) -> feature map
DEFAULT_SLOPE = 1.5
CLICK_MAP_CHANNELS = 4  # The output of `data.click_encoding.encode_clicks`.
SMALL_MODEL_PARAMETER_COUNT = 1_000_000


def identity_probe(name: str, x: Array, channel_axis: int) -> Array:
    """The default `Probe`: returns `x`."""
    return x


def check_size_multiple(model_name: str, height: int, width: int, *, multiple: int) -> None:
    """Raises a `UserError` unless `height` and `width` are positive multiples of `multiple`."""
    if height % multiple or width % multiple or min(height, width) <= 0:
        first = max(min(height, width) // multiple, 1)
        examples = ", ".join(str(multiple * factor) for factor in range(first, first + 3))
        raise UserError(
            f"{model_name} requires a height and width that are multiples of {multiple} (such as {examples}), "
            f"but got {height}×{width}."
        )


def has_call_argument(model: nn.Module, argument: str) -> bool:
    """Returns whether `model.__call__` has a parameter named `argument`."""
    return argument in inspect.signature(type(model).__call__).parameters


def apply_eval(model: nn.Module, variables: Variables, images: Array, **optional_inputs: Any) -> OutputMaps:
    """Returns the outputs of `model` with `train=False`. Each of `optional_inputs` is passed unless None."""
    return _to_output_maps(model.apply(variables, images, train=False, **_omit_none(optional_inputs)), images)


def apply_train(
    model: nn.Module, variables: Variables, images: Array, keys: Array, *, click_maps: Array | None = None
) -> tuple[OutputMaps, Variables]:
    """Returns the outputs of `model` with `train=True`, and the updated collections other than "params"."""
    outputs, updated_collections = model.apply(
        variables,
        images,
        mutable=list(get_mutable_collections(variables)),
        # Flax falls back to the "params" stream for any other RNG name that a module requests.
        rngs={"params": keys[0], "dropout": keys[0]},
        **_get_training_kwargs(model, keys, click_maps),
    )
    return _to_output_maps(outputs, images, get_supervision_weights(model)), dict(updated_collections)


def compute_logits_and_slopes(
    model: nn.Module, variables: Variables, images: Array, **optional_inputs: Any
) -> tuple[Array, Array]:
    """Returns the mask logits and their slopes, both [batch, height, width], for preprocessed `images`."""
    outputs = apply_eval(model, variables, images, **optional_inputs)
    return outputs["mask"], get_slope(outputs)


def get_slope(outputs: OutputMaps) -> Array:
    """Returns the decrease of each logit per contour level: the "slope" output, or else `DEFAULT_SLOPE`."""
    return outputs.get("slope", jnp.full_like(outputs["mask"], DEFAULT_SLOPE))


def get_supervision_weights(model: nn.Module) -> dict[str, float]:
    """Returns the loss weight of each output that is trained as the mask's logits."""
    return {"mask": 1.0, **getattr(model, "auxiliary_weights", {})}


def get_mutable_collections(variables: Variables) -> Variables:
    """Returns every collection except "params", such as "batch_stats"."""
    return {name: collection for name, collection in variables.items() if name != "params"}


def count_parameters(params: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def is_small_model(params: Params) -> bool:
    """Returns whether the model is small enough for per-operation overhead to dominate its run time."""
    return count_parameters(params) < SMALL_MODEL_PARAMETER_COUNT


def init_variables(model: nn.Module, *, seed: int, image_size: int) -> Variables:
    """Returns initial variables. Dead code elimination removes the forward pass, so only initializers run."""
    traced, shapes = jax.make_jaxpr(lambda: _init_model(model, seed, image_size), return_shape=True)()
    init_jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    init: Callable[..., Any] = functools.partial(jax.core.eval_jaxpr, init_jaxpr)
    if not uses_numpy_initializers(init_jaxpr):  # Run eagerly, Flax's initializers compile once per shape.
        init = jax.jit(init)
    return jax.tree.unflatten(jax.tree.structure(shapes), init(traced.consts))


def get_variable_shapes(model: nn.Module, *, image_size: int) -> Variables:
    """Returns the variables of `model` as `jax.ShapeDtypeStruct`s."""
    return jax.eval_shape(lambda: _init_model(model, 0, image_size))


def _init_model(model: nn.Module, seed: int, image_size: int) -> Variables:
    """Initializes with `train=True`, because auxiliary heads may exist only in training."""
    key, images = jax.random.key(seed), jnp.zeros((1, image_size, image_size, 3))
    click_maps = None
    if getattr(model, "clicks", False) is True:
        if not has_call_argument(model, "click_maps"):
            raise UserError("model.clicks is true, so the model's __call__ must take click_maps=None.")
        click_maps = jnp.zeros((1, image_size, image_size, CLICK_MAP_CHANNELS))
    outputs, variables = model.init_with_output(
        {"params": key, "dropout": key}, images, **_get_training_kwargs(model, key[None], click_maps)
    )
    _to_output_maps(outputs, images, get_supervision_weights(model))  # Validates the output shapes.
    return dict(variables)


def _get_training_kwargs(model: nn.Module, keys: Array, click_maps: Array | None) -> dict[str, Any]:
    model_keys = keys if has_call_argument(model, "keys") else None
    return _omit_none({"train": True, "keys": model_keys, "click_maps": click_maps})


def _omit_none(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if value is not None}


def _to_output_maps(outputs: Any, images: Array, logit_names: Collection[str] = ("mask",)) -> OutputMaps:
    """Validates a model's return value, and converts logits and "slope" to float32 [batch, height, width]."""
    output_maps = dict(outputs) if isinstance(outputs, dict) else {"mask": outputs}
    expected_shape = images.shape[:3]
    for name in logit_names:
        shape = getattr(output_maps.get(name), "shape", None)
        if shape not in (expected_shape, (*expected_shape, 1)):
            actual = f"an array of shape {list(shape)}" if shape is not None else f"a {type(outputs).__name__}"
            raise UserError(
                f"For images of shape {list(images.shape)}, the model returns {actual}. It must return one "
                f"logit per pixel, with shape {list(expected_shape)} or {[*expected_shape, 1]}, or a dict with "
                f'such logits under "{name}".'
            )
    return output_maps | {
        name: output_maps[name].reshape(expected_shape).astype(jnp.float32)
        for name in (*logit_names, "slope")
        if name in output_maps
    }
