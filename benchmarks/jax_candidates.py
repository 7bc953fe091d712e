"""This package's benchmark candidates. Each function returns a workload that runs the production code."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

import mcan_jax
from benchmarks import inputs
from benchmarks.harness import Workload
from benchmarks.sections import LIGHTWEIGHT_MODEL_NAMES
from lesion_io.duplicates import matching
from lesion_io.duplicates.matching import ImageDescriptors
from mcan_jax.config.building import build_model
from mcan_jax.data.batches import TrainingBatch
from mcan_jax.data.loading import prepare_dataset
from mcan_jax.evaluation.mask_sources import ModelMaskSource, create_mask_loss_fn
from mcan_jax.evaluation.scoring import compute_validation_metrics
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.models import losses
from mcan_jax.models.interface import Variables, init_variables
from mcan_jax.runtime import devices
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.training import planning
from mcan_jax.training.state import create_train_state
from mcan_jax.training.step import create_train_step


def make_train_step(
    model_name: str, shape: tuple[int, int], batch_size: int, model_fields: dict[str, Any]
) -> Workload:
    """Returns a training step from uint8 pixels on the host, including augmentation and gradient clipping."""
    overrides = {
        "train.batch_size": batch_size,
        **{f"model.{name}": value for name, value in model_fields.items()},
    }
    if model_name == "unet":  # A `module:Class` reference takes the code path of user-defined models.
        overrides = {"model.name": "mcan_jax.models.unet:UNet", **overrides}
    if model_name in LIGHTWEIGHT_MODEL_NAMES:
        model_name, overrides = "mcan", {"model.name": model_name, **overrides}
    config = mcan_jax.get_config(model_name, overrides)
    spec, variables = planning.create_step_spec(config, steps_per_epoch=1000), _init_variables(config)
    train_step = create_train_step(spec, planning.create_executor(config, spec, variables))
    state = devices.put_on_devices(create_train_state(variables, spec.optimizer), devices.REPLICATED)
    pixels, masks = inputs.make_random_batch(shape, batch_size)
    batch = TrainingBatch(pixels, 255 * masks, np.zeros(batch_size, np.float32))

    def run_step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(train_step(state, devices.put_on_devices(batch, devices.SHARDED)))

    return run_step


def make_forward_pass(model_name: str, shape: tuple[int, int]) -> Workload:
    segmenter = Segmenter(_make_random_model(model_name, shape[0]), batched=False)
    pixels, _ = inputs.make_random_batch(shape, 1)
    return lambda: segmenter.compute_logits(pixels)


def make_evaluation(model_name: str, source: Path, image_size: int) -> Workload:
    loss = create_mask_loss_fn(losses.get_loss("bce_dice"))
    mask_source = ModelMaskSource(_make_random_model(model_name, image_size), loss=loss)
    examples = prepare_dataset("folder", str(source), image_size).get_split("train")
    return lambda: compute_validation_metrics(mask_source, examples, label="Scoring")


def make_descriptor_extraction(image_count: int) -> Workload:
    images = list(_generate_noise_images(100))
    return lambda: ImageDescriptors.from_images(images[index % 100] for index in range(image_count))


def make_duplicate_search(image_count: int) -> Workload:
    """Returns a search for `image_count` evaluation images among as many training images."""
    queries, references = (
        ImageDescriptors.from_images(_generate_noise_images(image_count, seed=seed)) for seed in (0, 1)
    )
    return lambda: matching.find_duplicates(queries, references=references)


def make_duplicate_grouping(image_count: int) -> Workload:
    descriptors = ImageDescriptors.from_images(_generate_noise_images(image_count))
    return functools.partial(matching.find_duplicate_pairs, descriptors)


def _generate_noise_images(count: int, *, seed: int = 0) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    for _ in range(count):
        noise = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
        yield np.asarray(noise.resize((128, 128), Image.Resampling.BILINEAR))


def _make_random_model(model_name: str, image_size: int) -> TrainedModel:
    """Returns a model without TTA or post-processing, like the PyTorch baseline."""
    overrides = {"data.image_size": image_size, "predict.flips": False, "predict.one_lesion": False}
    config = mcan_jax.get_config(model_name, overrides)
    return TrainedModel.from_config(config, _init_variables(config))


def _init_variables(config: ConfigDict) -> Variables:
    return init_variables(build_model(config), seed=0, image_size=config.data.image_size)
