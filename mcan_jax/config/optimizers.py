"""Creates the Optax transformation that `train.optimizer` names."""

import inspect
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax import user_code

if TYPE_CHECKING:
    import optax


def has_weight_decay_parameter(reference: str) -> bool:
    return "weight_decay" in inspect.signature(_load_function(reference)).parameters


def create_transformation(train_config: ConfigDict, learning_rate: ArrayLike) -> optax.GradientTransformation:
    """Returns gradient clipping, followed by the optimizer at `learning_rate`, which may be traced."""
    import optax  # Lazy, since loading a config with the default optimizer does not need it.

    function, weight_decay = _load_function(train_config.optimizer), train_config.weight_decay
    clip = optax.clip_by_global_norm(train_config.clip_norm) if train_config.clip_norm else optax.identity()
    if has_weight_decay_parameter(train_config.optimizer):
        return optax.chain(clip, function(learning_rate=learning_rate, weight_decay=weight_decay))
    l2_penalty = optax.add_decayed_weights(weight_decay)  # Added to the gradient, as in PyTorch's SGD.
    return optax.chain(clip, l2_penalty, function(learning_rate=learning_rate))


def validate_optimizer(train_config: ConfigDict) -> None:
    """Raises UserError unless one update with `train.optimizer` can be traced, and its state saved."""

    def trace_update(params: Any, learning_rate: jax.Array) -> Any:
        state = create_transformation(train_config, train_config.learning_rate).init(params)
        return create_transformation(train_config, learning_rate).update(params, state, params)[1]

    _load_function(train_config.optimizer)
    params = {"layer": {"kernel": np.zeros((2, 2), np.float32), "bias": np.zeros(2, np.float32)}}
    try:
        state = jax.eval_shape(trace_update, params, np.float32(1))
    except Exception as error:  # The function may be user code, which can raise anything.
        raise UserError(
            f"train.optimizer={train_config.optimizer} failed. {type(error).__name__}: {error}. It must take "
            "learning_rate, and return an Optax transformation that needs only the gradients and the weights."
        ) from error
    if any(
        not leaf.size or jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        for leaf in jax.tree.leaves(state)
    ):
        raise UserError(
            f"The state of train.optimizer={train_config.optimizer} has a PRNG key or an empty array, which a "
            "checkpoint cannot store. Choose another optimizer."
        )


def _load_function(reference: str) -> Any:
    if not user_code.is_reference(reference) or not callable(function := user_code.load_reference(reference)):
        raise UserError(f"train.optimizer must be a module:function, such as optax:lion, but is '{reference}'.")
    return function
