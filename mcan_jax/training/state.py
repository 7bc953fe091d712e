"""The state that training carries between steps, and the exponential moving average (EMA) in it."""

from collections.abc import Collection
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
from clu import metrics
from jax import Array

from mcan_jax.models.interface import Params, Variables, get_mutable_collections
from mcan_jax.training.optimizer import Optimizer, OptimizerState


class TrainState(flax.struct.PyTreeNode):
    """Checkpoints store these fields by name, and their checksums depend on this order."""

    step: Array
    trainable: Params
    frozen: Params  # These modules get no gradient, weight decay or optimizer state.
    optimizer: OptimizerState
    epoch_loss: metrics.Average
    statistics: Variables  # The collections other than "params", such as "batch_stats".
    ema: Variables  # The EMA of `trainable`, under "params", and of `statistics`. Empty if it is disabled.

    @property
    def variables(self) -> Variables:
        return {"params": self.trainable | self.frozen, **self.statistics}

    @property
    def eval_variables(self) -> Variables:
        """The variables for validation and the best checkpoint: the EMA if there is one."""
        return self.ema | {"params": self.ema["params"] | self.frozen} if self.ema else self.variables

    def update_ema(self, max_decay: float) -> Self:
        """Sets ema = decay × ema + (1 − decay) × variables.

        The decay is min(max_decay, (1 + step) / (10 + step)), so the initial weights do not dominate a
        short run's average.
        """
        decay = jnp.minimum(max_decay, (1 + self.step) / (10 + self.step))

        def update_leaf(average: Array, value: Array) -> Array:
            if not jnp.issubdtype(value.dtype, jnp.floating):  # A counter, for example.
                return value
            return (value + decay * (average - value)).astype(value.dtype)

        return self.replace(
            ema=jax.tree.map(update_leaf, self.ema, {"params": self.trainable, **self.statistics})
        )


def create_train_state(
    variables: Variables, optimizer: Optimizer, *, frozen_modules: Collection[str] = (), use_ema: bool = False
) -> TrainState:
    """Returns the state at step 0. `frozen_modules` names top-level keys of `variables["params"]`."""
    params, statistics = variables["params"], get_mutable_collections(variables)
    trainable = {module: weights for module, weights in params.items() if module not in frozen_modules}
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        trainable=trainable,
        frozen={module: params[module] for module in frozen_modules},
        optimizer=jax.jit(optimizer.init)(trainable),
        epoch_loss=metrics.Average.empty(),
        statistics=statistics,
        # A copy, since the step cannot donate one buffer twice.
        ema=jax.tree.map(lambda leaf: leaf.copy(), {"params": trainable, **statistics}) if use_ema else {},
    )
