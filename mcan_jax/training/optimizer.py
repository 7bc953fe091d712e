"""The optimizer, with its learning-rate schedules and per-module rate factors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from mcan_jax import ops
from mcan_jax.config.fields import DEFAULT_OPTIMIZER
from mcan_jax.config.optimizers import create_transformation
from mcan_jax.models.interface import Params, count_parameters, is_small_model

OptimizerState = dict[str, Any]  # The states of "plateau", and of "adamw" or "custom".


def _create_repeating_cosine(peak: float, half_period: int, min_ratio: float) -> optax.Schedule:
    """Optax's cosine stays at its minimum, whereas the schedule of MCAN's paper rises again."""
    cosine = optax.cosine_decay_schedule(peak, half_period, alpha=min_ratio)
    return lambda step: cosine(half_period - jnp.abs(step % (2 * half_period) - half_period))


class Optimizer:
    """The learning rate is a function of the step, times a scale that reduce-on-plateau lowers.

    Args:
        train_config: The `train` section.
        steps_per_epoch: Converts that section's epochs to steps.
    """

    def __init__(self, train_config: ConfigDict, *, steps_per_epoch: int) -> None:
        self._config = train_config
        self._steps_per_epoch = steps_per_epoch
        self._state_key = "adamw" if train_config.optimizer == DEFAULT_OPTIMIZER else "custom"
        # Optax reduces on reaching `patience`. PyTorch, whose definition the papers use, on exceeding it.
        self._plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=train_config.plateau_patience + 1)

    def init(self, params: Params) -> OptimizerState:
        weights = ravel_pytree(params)[0] if self._can_ravel(params) else params
        state = create_transformation(self._config, self._config.learning_rate).init(weights)
        return {self._state_key: state, "plateau": self._plateau.init(jnp.zeros(()))}

    def update(
        self, params: Params, gradients: Any, state: OptimizerState, step: Array
    ) -> tuple[Params, OptimizerState]:
        """Returns the new `params` and `state`. A small model's `gradients` may be one raveled vector."""
        transformation = create_transformation(self._config, self.get_learning_rate(step, state))
        factors = {module: self._config.rate_factors.get(module, 1.0) for module in params}
        if self._can_ravel(params):
            return self._update_raveled(params, gradients, state, transformation, factors)
        if not isinstance(gradients, dict):
            gradients = ravel_pytree(params)[1](gradients)
        updates, new_state = transformation.update(gradients, state[self._state_key], params)
        updates = {module: optax.tree.scale(factors[module], updates[module]) for module in params}
        return optax.apply_updates(params, updates), state | {self._state_key: new_state}

    def update_plateau_state(self, state: OptimizerState, validation_loss: float) -> OptimizerState:
        _, plateau = jax.jit(self._plateau.update)({}, state["plateau"], value=jnp.float32(validation_loss))
        return state | {"plateau": plateau}

    def get_learning_rate(self, step: Array | int, state: OptimizerState) -> Array:
        scale = state["plateau"].scale if self._config.schedule == "plateau" else 1
        return self._create_schedule()(step) * scale

    def describe_schedule(self) -> str:
        """Returns the predicate of a sentence whose subject is the learning rate."""
        config = self._config
        start = f"{'warms up to' if config.warmup_share else 'starts at'} {config.learning_rate:g}"
        if config.schedule == "plateau":
            return f"{start}, and halves when the validation loss plateaus"
        min_rate, epochs = config.cosine_floor * config.learning_rate, config.cosine_epochs or config.epochs
        return f"{start}, and decays on a cosine to {min_rate:g} at epoch {epochs}"

    def _create_schedule(self) -> optax.Schedule:
        config, peak = self._config, self._config.learning_rate
        total_steps = config.epochs * self._steps_per_epoch
        warmup_steps = int(config.warmup_share * total_steps)
        if config.schedule == "plateau":
            schedule = optax.constant_schedule(peak)
        elif config.cosine_epochs:
            half_period = config.cosine_epochs * self._steps_per_epoch
            schedule = _create_repeating_cosine(peak, half_period, config.cosine_floor)
        else:
            decay_steps = max(total_steps - warmup_steps, 1)
            schedule = optax.cosine_decay_schedule(peak, decay_steps, alpha=config.cosine_floor)
        if not warmup_steps:
            return schedule
        warmup = optax.linear_schedule(peak / (warmup_steps + 1), peak, warmup_steps)
        return optax.join_schedules([warmup, schedule], [warmup_steps])

    def _can_ravel(self, params: Params) -> bool:
        """AdamW is elementwise. Other optimizers, such as LAMB and Muon, depend on each array's shape."""
        return self._config.optimizer == DEFAULT_OPTIMIZER and is_small_model(params)

    def _update_raveled(
        self,
        params: Params,
        gradients: Any,
        state: OptimizerState,
        transformation: optax.GradientTransformation,
        factors: dict[str, float],
    ) -> tuple[Params, OptimizerState]:
        """Updates one vector, since XLA would compile AdamW separately for each of hundreds of tiny arrays."""
        weights, unravel = ravel_pytree(params)
        updates, adamw = transformation.update(ravel_pytree(gradients)[0], state["adamw"], weights)
        modules = sorted(params)  # The order of `ravel_pytree`.
        sizes = [count_parameters(params[module]) for module in modules]
        weight_factors = np.repeat([factors[module] for module in modules], sizes)
        return unravel(ops.barrier(weights + weight_factors * updates)), state | {"adamw": adamw}
