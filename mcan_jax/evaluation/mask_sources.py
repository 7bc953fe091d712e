"""The interface that supplies the masks to score, and its implementation for trained models."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from PIL import Image

from lesion_io.masks import binary_masks
from mcan_jax.data.batches import EvaluationBatch
from mcan_jax.data.dataset import Examples
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.inference.postprocessing import compute_mask
from mcan_jax.inference.tta import Logits
from mcan_jax.models.losses import Loss
from mcan_jax.storage.model_file import TrainedModel

MaskLossFn = Callable[[np.ndarray, np.ndarray], Array]  # Takes one image's logits and ground truth.


class PredictedMask(NamedTuple):
    native: np.ndarray  # bool, at the ground truth's resolution
    resized: np.ndarray  # bool, at the prepared image size
    confidence: float | None = None
    loss: float | None = None
    resized_from: str | None = None  # The mask file's size, such as "512×512", if not the ground truth's.


class MaskSource(Protocol):
    batch_size: int

    def __call__(self, batch: EvaluationBatch) -> Iterator[PredictedMask]:
        """Yields one mask at a time, because masks can be large. Must be thread-safe."""


class MultiSizeImageLookup:
    """Looks up a batch's images in the same split, prepared at smaller image sizes.

    Downsampling the batch itself would give other pixels than prediction, which resizes the original image.
    """

    def __init__(self, examples_by_size: Mapping[int, Examples]) -> None:
        self._smaller_examples = dict(examples_by_size)
        self._largest_examples = self._smaller_examples.pop(max(examples_by_size))
        self._indices_by_id = collections.defaultdict(list)  # Examples have the same order at every size.
        for index, example in enumerate(self._largest_examples):
            self._indices_by_id[example["id"].decode()].append(index)

    def __call__(self, batch: EvaluationBatch) -> dict[int, np.ndarray]:
        indices = list(map(self._find_index, batch.ids, batch.images, strict=True))
        return {
            size: np.stack([examples[index]["image"] for index in indices])
            for size, examples in self._smaller_examples.items()
        }

    def _find_index(self, id: str, pixels: np.ndarray) -> int:
        # An id can occur in two splits, so the pixels are compared too.
        return next(
            index
            for index in self._indices_by_id[id]
            if np.array_equal(self._largest_examples[index]["image"], pixels)
        )


class ModelMaskSource:
    """Yields the masks that prediction returns.

    Args:
        *models: One model, or the members of an ensemble. Batches must have the largest of their image sizes.
        image_lookup: Supplies the images at the other sizes. Required if the sizes differ.
        loss: If given, it is evaluated on the first model's logits for each image.
    """

    def __init__(
        self,
        *models: TrainedModel,
        image_lookup: MultiSizeImageLookup | None = None,
        loss: MaskLossFn | None = None,
    ) -> None:
        self.ensemble, self._image_lookup, self._loss_fn = Ensemble(models, batched=True), image_lookup, loss
        self.batch_size = min(segmenter.batch_size for segmenter in self.ensemble.segmenters)

    def __call__(self, batch: EvaluationBatch) -> Iterator[PredictedMask]:
        images_by_size = {max(self.ensemble.image_sizes): batch.images}
        if self._image_lookup:
            images_by_size |= self._image_lookup(batch)
        logits_by_model = [
            segmenter.compute_logits(images_by_size[segmenter.image_size])
            for segmenter in self.ensemble.segmenters
        ]
        losses = self._compute_losses(logits_by_model[0], batch.masks)
        for *logits, loss, pixels, mask, png in zip(
            *logits_by_model, losses, batch.images, batch.masks, batch.native_masks, strict=True
        ):
            segmentation = self.ensemble.postprocess(logits, pixels)
            native, resized = (
                compute_mask(segmentation.probability, shape=shape, threshold=self.ensemble.threshold)
                for shape in (binary_masks.read_stored_shape(png), mask.shape)
            )
            yield PredictedMask(native, resized, segmentation.confidence, loss)

    def _compute_losses(self, batch_logits: list[Logits], masks: np.ndarray) -> Sequence[float | None]:
        if not self._loss_fn:
            return [None] * len(batch_logits)
        level = self.ensemble.segmenters[0].predict_config.level
        # Dispatch all before reading any, so that the host blocks on the accelerator only once.
        pending = [
            self._loss_fn(logits.at_level(level), mask)
            for logits, mask in zip(batch_logits, masks, strict=True)
        ]
        return list(map(float, pending))


def create_mask_loss_fn(loss: Loss) -> MaskLossFn:
    """Returns `loss` for one image, jitted. It omits the auxiliary outputs' terms, which only training has."""

    def compute_loss(logits: Array, mask: Array) -> Array:
        return loss({"mask": logits[None]}, loss.compute_targets(mask[None].astype(logits.dtype)))[0]

    return jax.jit(compute_loss)


def resize_mask(mask: np.ndarray, *, shape: tuple[int, ...]) -> np.ndarray:
    """Resizes a bool `mask` bilinearly to `shape`, and thresholds it at 0.5."""
    resized = binary_masks.to_pil_image(mask).resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(resized) > 127
