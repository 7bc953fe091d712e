"""Converts a config to the arguments of the training step: its spec, its sampler and its micro-batch plan."""

import functools
import logging
import math

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax.config.building import build_model
from mcan_jax.config.fields import get_forward_references, split_list_field
from mcan_jax.data.augmentation.pipeline import augment_example
from mcan_jax.data.click_encoding import accepts_clicks
from mcan_jax.data.sources import parse_sources
from mcan_jax.models import interface, losses
from mcan_jax.models.interface import Params, Variables, is_small_model
from mcan_jax.runtime import devices, execution
from mcan_jax.training.optimizer import Optimizer
from mcan_jax.training.step import TrainStepSpec

CPU_ACTIVATION_BYTES = 8 * 2**30  # A constant, so that a run is the same on every CPU.
USABLE_MEMORY_FRACTION = 0.8  # Of an accelerator's memory. Libraries need the rest as workspace.
WEIGHT_COPY_COUNT = 6  # The weights, Adam's two moments, a gradient, the gradient sum, and the update.
# MCAN allocates 20 MB for this many pixels, and glibc reuses blocks of up to 32 MB without tuning.
MAX_UNTUNED_PIXELS = 4 * 128**2
MAX_SOURCE_WEIGHT = 1000
log = logging.getLogger(__name__)


def create_step_spec(config: ConfigDict, *, steps_per_epoch: int) -> TrainStepSpec:
    extra_augmentations = split_list_field(config.augment.extra)
    return TrainStepSpec(
        model=build_model(config),
        loss=losses.get_loss(config.train.loss),
        optimizer=Optimizer(config.train, steps_per_epoch=steps_per_epoch),
        preprocess=config.preprocess,
        augment=functools.partial(augment_example, config=config.augment, extra=extra_augmentations),
        seed=config.seed,
        soft_targets=bool(config.train.teacher),
        ema_decay=config.train.ema_decay,
        click_fraction=config.train.click_fraction if accepts_clicks(config.model) else 0.0,
        prediction_level=config.predict.level,
    )


def parse_source_weights(config: ConfigDict) -> list[float]:
    """Parses `train.source_weights`: empty, or one weight for `data.source` and each source of `data.also`."""
    text, source_count = config.train.source_weights, 1 + len(parse_sources(config.data.also))
    try:
        weights = [float(item) for item in split_list_field(text)]
    except ValueError:
        weights = [math.nan]
    if weights and (len(weights) != source_count or not all(0 < each <= MAX_SOURCE_WEIGHT for each in weights)):
        raise UserError(
            f"Invalid train.source_weights '{text}'. Give one comma-separated number, above 0 and at most "
            f"{MAX_SOURCE_WEIGHT}, for data.source and for each source of data.also: {source_count} in all."
        )
    return weights


def needs_tuned_allocator(config: ConfigDict) -> bool:
    """Returns whether the tuned allocator speeds up a CPU step. If not, its one arena adds lock contention."""
    images_per_thread = config.train.batch_size // execution.get_max_thread_count(config.train.batch_size)
    return config.model.name != "mcan" or images_per_thread * config.data.image_size**2 > MAX_UNTUNED_PIXELS


def create_executor(
    config: ConfigDict, spec: TrainStepSpec, variables: Variables
) -> execution.MicroBatchExecutor:
    return execution.MicroBatchExecutor(create_micro_batch_plan(config, spec, variables))


def create_micro_batch_plan(
    config: ConfigDict, spec: TrainStepSpec, variables: Variables
) -> execution.MicroBatchPlan:
    train = config.train
    # The built-in models and losses treat each image independently, unless they have batch statistics.
    is_per_image = not get_forward_references(config) and not interface.get_mutable_collections(variables)
    allow_threads = is_per_image and is_small_model(variables["params"])
    if train.micro_batch_size or (allow_threads and devices.is_cpu()):
        max_device_batch_size = train.micro_batch_size or train.batch_size
    else:
        max_device_batch_size = estimate_max_device_batch_size(
            spec, variables, image_size=config.data.image_size
        )
    plan = execution.plan_micro_batches(
        train.batch_size,
        max_device_batch_size=max_device_batch_size,
        ghost_batch_size=train.ghost_batch_size,
        allow_threads=allow_threads,
    )
    micro_batch_size = train.batch_size // (plan.accumulation_steps * plan.thread_count)
    if micro_batch_size < (minimum := getattr(spec.model, "min_micro_batch_size", 1)):
        raise UserError(
            f"{config.model.name} needs micro-batches of {minimum} or more images, not {micro_batch_size}. "
            "Raise train.batch_size, train.micro_batch_size or train.ghost_batch_size."
        )
    if plan.accumulation_steps > 1:
        log.info("Each batch takes %d gradient accumulation steps.", plan.accumulation_steps)
    return plan


def estimate_max_device_batch_size(spec: TrainStepSpec, variables: Variables, *, image_size: int) -> int:
    """Divides the memory by one image's VJP residuals. XLA keeps fewer, so the estimate is conservative."""

    def get_residuals(variables: Variables, images: jax.Array) -> list[jax.Array]:
        keys = jax.random.split(jax.random.key(0), len(images))

        def compute_outputs(params: Params) -> interface.OutputMaps:
            return interface.apply_train(spec.model, variables | {"params": params}, images, keys)[0]

        return jax.tree.leaves(jax.vjp(compute_outputs, variables["params"])[1])

    weight_bytes = 4 * interface.count_parameters(variables["params"])
    image = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    residuals = jax.eval_shape(get_residuals, variables, image)
    bytes_per_image = sum(each.size * each.dtype.itemsize for each in residuals) - weight_bytes
    available_bytes: float = CPU_ACTIVATION_BYTES
    if memory_limit := devices.get_memory_limit():
        copy_count = WEIGHT_COPY_COUNT + bool(spec.ema_decay)
        available_bytes = USABLE_MEMORY_FRACTION * memory_limit - copy_count * weight_bytes
    return max(int(available_bytes // max(bytes_per_image, 1)), 1)
