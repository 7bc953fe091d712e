"""The training step: augment a batch, simulate clicks, accumulate gradients, and apply one update."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from clu import metrics
from jax import Array
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from mcan_jax import ops
from mcan_jax.data.augmentation.random_parameters import derive_key
from mcan_jax.data.batches import TrainingBatch
from mcan_jax.data.click_encoding import PADDING, encode_clicks
from mcan_jax.data.preprocess import ColorBalance, estimate_color_balance, normalize_images
from mcan_jax.models import interface
from mcan_jax.models.interface import OutputMaps, Params, Variables, is_small_model
from mcan_jax.models.losses import Loss
from mcan_jax.runtime import devices
from mcan_jax.runtime.execution import MicroBatchExecutor
from mcan_jax.training import click_simulation
from mcan_jax.training.click_simulation import SimulatedClicks
from mcan_jax.training.optimizer import Optimizer
from mcan_jax.training.state import TrainState

# Returns the next state and the batch's mean loss.
TrainStepFn = Callable[[TrainState, TrainingBatch], tuple[TrainState, Array]]


class TrainStepSpec(NamedTuple):
    model: nn.Module
    loss: Loss
    optimizer: Optimizer
    preprocess: ConfigDict  # The `preprocess` section.
    augment: Callable[
        [Array, Array, Array, ColorBalance], tuple[Array, Array]
    ]  # `augment_example`, configured.
    seed: int
    soft_targets: bool = False  # Whether the masks are probabilities, which must not be thresholded.
    ema_decay: float = 0.0
    click_fraction: float = 0.0  # Of each batch. 0 for a model that takes no clicks.
    prediction_level: float = 0.0  # The level of the masks that a user corrects.


class AugmentedBatch(NamedTuple):
    keys: Array  # One PRNG key per image, for the model.
    images: Array
    masks: Array
    levels: Array
    clicks: SimulatedClicks | None = None


class MicroBatch(NamedTuple):
    keys: Array
    images: Array
    targets: OutputMaps
    levels: Array
    click_maps: Array | None


class GradientSums(NamedTuple):
    loss: Array  # Summed over images.
    gradients: Any  # Summed over images. A small model's are one raveled vector.
    statistics: Variables  # Summed over micro-batches.


def create_train_step(spec: TrainStepSpec, executor: MicroBatchExecutor) -> TrainStepFn:
    """Returns `train_step`, which donates its state.

    Its randomness depends only on `spec.seed`, the step and each example's index in the batch.
    """
    use_platform_ops, micro_batch_count = ops.forms_for(executor.platform), executor.micro_batch_count
    create_micro_batches = _create_input_fn(spec, executor)

    @executor.sum_over_micro_batches
    @use_platform_ops
    def compute_gradients(weights: tuple[Params, Params, Variables], batch: MicroBatch) -> GradientSums:
        trainable, frozen, statistics = weights

        def compute_loss(trainable: Params) -> tuple[Array, Variables]:
            variables = {"params": trainable | frozen, **statistics}
            outputs, new_statistics = interface.apply_train(
                spec.model, variables, batch.images, batch.keys, click_maps=batch.click_maps
            )
            offsets = interface.get_slope(outputs) * batch.levels[:, None, None]
            losses = [
                weight * jnp.sum(spec.loss(outputs | {"mask": outputs[name] - offsets}, batch.targets))
                for name, weight in interface.get_supervision_weights(spec.model).items()
            ]
            return functools.reduce(jnp.add, losses), new_statistics

        (loss, new_statistics), gradients = jax.value_and_grad(compute_loss, has_aux=True)(trainable)
        return GradientSums(loss, _pack_gradients(gradients), new_statistics)

    @functools.partial(executor.jit, donate_argnums=0, static_argnums=2)
    @use_platform_ops
    def apply_gradients(state: TrainState, sums: GradientSums, batch_size: int) -> tuple[TrainState, Array]:
        loss, gradients = optax.tree.scale(1 / batch_size, (sums.loss, sums.gradients))
        trainable, optimizer = spec.optimizer.update(state.trainable, gradients, state.optimizer, state.step)
        state = state.replace(
            step=state.step + 1,
            trainable=trainable,
            optimizer=optimizer,
            epoch_loss=state.epoch_loss.merge(metrics.Average.from_model_output(loss)),
            statistics=jax.tree.map(
                lambda total: (total / micro_batch_count).astype(total.dtype), sums.statistics
            ),
        )
        return state.update_ema(spec.ema_decay) if spec.ema_decay else state, loss

    is_first_call = True

    def train_step(state: TrainState, batch: TrainingBatch) -> tuple[TrainState, Array]:
        nonlocal is_first_call
        if is_first_call:
            is_first_call = False
            executor.compile_async(apply_gradients, *_get_update_shapes(state), len(batch.pixels))
        micro_batches = create_micro_batches(state, batch)
        sums = compute_gradients((state.trainable, state.frozen, state.statistics), micro_batches)
        return apply_gradients(state, sums, len(batch.pixels))

    return train_step


def _create_input_fn(
    spec: TrainStepSpec, executor: MicroBatchExecutor
) -> Callable[[TrainState, TrainingBatch], list[MicroBatch]]:
    """Returns the function that turns a batch into micro-batches. Without clicks it is one XLA program."""

    def compile_sharded(function: Callable[..., Any]) -> Callable[..., Any]:
        return executor.jit_sharded(ops.forms_for(executor.platform)(function))

    @compile_sharded
    def augment_and_split(step: Array, batch: TrainingBatch) -> list[MicroBatch]:
        return _split_batch(spec, _augment_batch(spec, step, batch), executor.micro_batch_count)

    if not spec.click_fraction:
        return lambda state, batch: augment_and_split(state.step, batch)

    @compile_sharded
    def augment_and_select(step: Array, batch: TrainingBatch) -> AugmentedBatch:
        return _initialize_clicks(spec, _augment_batch(spec, step, batch))

    @compile_sharded
    def add_clicks(variables: Variables, batch: AugmentedBatch, round_index: Array) -> SimulatedClicks:
        return _add_corrective_clicks(spec, variables, batch, round_index)

    @compile_sharded
    def split_batch(batch: AugmentedBatch) -> list[MicroBatch]:
        return _split_batch(spec, batch, executor.micro_batch_count)

    def create_micro_batches(state: TrainState, batch: TrainingBatch) -> list[MicroBatch]:
        augmented = augment_and_select(state.step, batch)
        for round_index in range(click_simulation.ROUND_COUNT):
            augmented = augmented._replace(clicks=add_clicks(state.variables, augmented, round_index))
        return split_batch(augmented)

    return create_micro_batches


def _augment_batch(spec: TrainStepSpec, step: Array, batch: TrainingBatch) -> AugmentedBatch:
    step_key = jax.random.fold_in(jax.random.key(spec.seed), step)
    augment_keys, model_keys = jax.random.split(step_key, (2, len(batch.pixels)))
    balance = estimate_color_balance(batch.pixels, method=spec.preprocess.balance)
    images, masks = jax.vmap(spec.augment)(augment_keys, batch.pixels, batch.masks, balance)
    if not spec.soft_targets:
        masks = (masks > 0.5).astype(masks.dtype)
    images = normalize_images(images, method=spec.preprocess.standardise)
    return AugmentedBatch(model_keys, images, masks, batch.levels)


def _count_prompted(spec: TrainStepSpec, batch: AugmentedBatch) -> int:
    """The first examples of a batch get the clicks. The batch is shuffled, so they are a random subset."""
    return math.ceil(spec.click_fraction * len(batch.images))


def _initialize_clicks(spec: TrainStepSpec, batch: AugmentedBatch) -> AugmentedBatch:
    keys = jax.vmap(lambda key: derive_key(key, "selection"))(batch.keys)
    is_prompted = jnp.arange(len(keys)) < _count_prompted(spec, batch)
    clicks, masks = jax.vmap(click_simulation.initialize_clicks)(keys, batch.masks, is_prompted)
    return batch._replace(masks=masks, clicks=clicks)


def _add_corrective_clicks(
    spec: TrainStepSpec, variables: Variables, batch: AugmentedBatch, round_index: Array
) -> SimulatedClicks:
    """Predicts the prompted examples with their clicks so far, and adds the clicks of `round_index`."""
    count = _count_prompted(spec, batch)
    prompted = jax.tree.map(lambda array: array[:count], batch)
    outputs = interface.apply_eval(spec.model, variables, prompted.images, click_maps=_encode_clicks(prompted))
    predicted = outputs["mask"] > interface.get_slope(outputs) * spec.prediction_level
    keys = jax.vmap(lambda key: derive_key(key, "correction"))(prompted.keys)
    clicks = jax.vmap(click_simulation.add_corrective_clicks, (0, 0, 0, 0, None))(
        keys, prompted.clicks, predicted, prompted.masks > 0.5, round_index
    )
    return jax.tree.map(lambda old, new: old.at[:count].set(new), batch.clicks, clicks)


def _encode_clicks(batch: AugmentedBatch) -> Array | None:
    if batch.clicks is None:
        return None
    return ops.barrier(encode_clicks(batch.clicks.points, batch.clicks.labels, size=batch.images.shape[1]))


def _split_batch(spec: TrainStepSpec, batch: AugmentedBatch, count: int) -> list[MicroBatch]:
    """Splits with a stride of `count`, so that each micro-batch has examples on every device."""
    levels = batch.levels
    if batch.clicks is not None:
        # A user corrects the mask at the prediction's level, so the clicks alone must convey the tightness.
        levels = jnp.where((batch.clicks.labels[:, 1:] != PADDING).any(1), spec.prediction_level, levels)
    targets = spec.loss.compute_targets(batch.masks)
    full_batch = MicroBatch(batch.keys, batch.images, targets, levels, _encode_clicks(batch))

    def slice_batch(start: int) -> MicroBatch:
        return jax.tree.map(lambda array: array[start::count], full_batch)

    return list(map(slice_batch, range(count)))


def _pack_gradients(gradients: Params) -> Any:
    """Ravels a small model's gradients, since one array is faster to dispatch and to add than hundreds."""
    return ravel_pytree(ops.barrier(gradients))[0] if is_small_model(gradients) else gradients


def _get_update_shapes(state: TrainState) -> tuple[TrainState, GradientSums]:
    shapes = jax.eval_shape(
        lambda state: (state, GradientSums(jnp.zeros(()), _pack_gradients(state.trainable), state.statistics)),
        state,
    )
    replicated = devices.get_sharding(devices.REPLICATED)
    return jax.tree.map(lambda shape: shape.update(sharding=replicated), shapes)
