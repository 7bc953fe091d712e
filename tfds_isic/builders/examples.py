"""Decodes and validates image and mask pairs, and converts them to TFDS examples."""

import dataclasses
import logging
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from lesion_io.errors import AmbiguousMasksError, DataError, format_bullet_list
from lesion_io.images import rotation
from lesion_io.masks import binary_masks
from lesion_io.masks.mask_reader import LoadedMask, MaskReader
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress
from tfds_isic import signatures
from tfds_isic.builders.tfds_internals import KeyedExamples
from tfds_isic.image_reader import ImageFileInfo, ImageReader
from tfds_isic.manifest import NAMING_RULE, ImageMaskPair, PairsBySplit
from tfds_isic.prepared_datasets import Reading

ORIENTATION_HINT = (
    "Annotation tools differ in whether they apply the EXIF orientation. Set "
    "--config.data.mask_orientation=displayed if the masks were drawn on the images as a viewer shows them, or "
    "--config.data.mask_orientation=stored if they were drawn on the stored pixels."
)
log = logging.getLogger(__name__)


def create_features(image_size: int) -> tfds.features.FeaturesDict:
    # Raw pixels are lossless, and need no decoding during training.
    def create_tensor(*shape: int, doc: str) -> tfds.features.Tensor:
        return tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes", doc=doc)

    return tfds.features.FeaturesDict(
        {
            "id": tfds.features.Text(doc="The stem of the image file."),
            "image": create_tensor(image_size, image_size, 3, doc="The EXIF-transposed image, resized."),
            "mask": create_tensor(
                image_size, image_size, doc="The resized mask: 1 is lesion, 0 is background."
            ),
            "native_mask": tfds.features.Image(
                shape=(None, None, 1), encoding_format="png", doc="The mask at its original size: 0 or 255."
            ),
        }
    )


@dataclasses.dataclass(frozen=True)
class DecodedPair:
    example: dict[str, Any]
    digest: bytes
    is_model_output: bool


class ExampleGenerator:
    """Decodes `splits` in order. After the first error it decodes the rest, and reports all errors together.

    Args:
        splits: The pairs of each non-empty split.
        reader: Decodes their images.
        reading: The lesion value and orientation of their masks.
        ambiguous: The manifest's errors about file ids.
        unpaired: The manifest's errors about files in no pair.
    """

    def __init__(
        self,
        splits: PairsBySplit,
        reader: ImageReader,
        reading: Reading,
        *,
        ambiguous: Sequence[str],
        unpaired: Sequence[str],
    ) -> None:
        self.splits, self.reading, self._reader = splits, reading, reader
        self._pending_splits = list(splits)
        self._errors, self._hints = [*ambiguous, *unpaired], {NAMING_RULE} if unpaired else set()
        self._digest = signatures.ContentDigest(reading)
        self._model_output_ids: dict[str, list[str]] = {}
        self._mask_reader: MaskReader | None = None

    def generate_splits(self, metadata: MutableMapping[str, Any]) -> dict[str, KeyedExamples]:
        """Returns an iterator for each split. Exhausting them fills in the dataset's `metadata`."""

        def generate_split(split: str) -> KeyedExamples:
            yield from self._decode_split(split)
            self.raise_for_errors()
            metadata["digest"], metadata["model_made"] = self._digest.to_hex(), self._model_output_ids
            metadata["reader_version"] = signatures.READER_VERSION

        return {split: generate_split(split) for split in self.splits}

    def raise_for_errors(self) -> None:
        """If there is any error so far, decodes the pending splits and raises a DataError that lists all."""
        if self._errors:
            for split in list(self._pending_splits):
                for _ in self._decode_split(split):
                    pass
            message = f"The data cannot be prepared because of these files:{format_bullet_list(self._errors)}"
            raise DataError("\n".join([message, *sorted(self._hints)]))

    def _get_mask_reader(self) -> MaskReader:
        """Creates the reader on first use, since inferring the encoding may read every mask."""
        if not self._mask_reader:
            masks = [pair.mask for pairs in self.splits.values() for pair in pairs]
            self._mask_reader = MaskReader(masks, value=self.reading.lesion_value)
        return self._mask_reader

    def _decode_split(self, split: str) -> KeyedExamples:
        self._pending_splits.remove(split)
        pairs, mask_reader = self.splits[split], self._get_mask_reader()
        example_count, non_empty_count, inverted_ids = 0, 0, []
        results: Iterator[DecodedPair | list[str]] = map_in_threads(self._decode_pair, pairs)
        for result in track_progress(results, label=f"Preparing {split}", total=len(pairs)):
            if isinstance(result, list):
                self._errors += result
                continue
            id, mask = result.example["id"], result.example["mask"]
            self._digest.add_pair(split, id, result.digest)
            example_count += 1
            non_empty_count += mask.any()
            if binary_masks.is_likely_inverted(mask) and not mask_reader.value:
                inverted_ids.append(id)
            if result.is_model_output:
                self._model_output_ids.setdefault(split, []).append(id)
            yield id, result.example
        if len(inverted_ids) > example_count / 2:
            self._errors.append(f"the {split} masks look inverted: {mask_reader.inverted_mask_hint}")
        elif inverted_ids:  # A lesion that fills the image looks inverted too.
            ids = format_bullet_list(inverted_ids)
            log.warning("These %s masks may be inverted, with dark for lesion:%s", split, ids)
        if example_count and not non_empty_count:
            if split == "train":
                self._errors.append("the train masks are all empty; add images with lesions")
            else:  # The split may be meant to measure false positives.
                log.warning("The %s masks are all empty.", split)

    def _decode_pair(self, pair: ImageMaskPair) -> DecodedPair | list[str]:
        """Returns the example of `pair`, or else its error messages."""
        errors = []
        try:
            image, info = self._reader.read_for_storage(pair.image)
        except DataError as error:
            errors.append(str(error))
        try:
            mask = self._get_mask_reader().read(pair.mask)
        except AmbiguousMasksError:
            raise
        except DataError as error:
            errors.append(str(error))
        if errors:
            return errors

        mask_image, png = mask.to_image_and_png()
        if self._needs_rotation(mask, mask_image.size, info):
            mask_image = rotation.apply_orientation(mask_image, info.orientation)
            png = binary_masks.encode_stored_mask(mask_image)
        if errors := self._check_alignment(pair, mask, mask_image.size, info):
            return errors
        resized_mask = binary_masks.resize_mask(mask_image, size=self._reader.size)
        info.sha256.update(mask.encoded)
        example = {"id": pair.id, "image": image, "mask": resized_mask.view(np.uint8), "native_mask": png}
        return DecodedPair(example, info.sha256.digest(), mask.decoded.is_model_output)

    def _needs_rotation(self, mask: LoadedMask, mask_size: tuple[int, int], info: ImageFileInfo) -> bool:
        """Returns whether `mask` was drawn on the stored pixels of an image that its EXIF tag transposes."""
        if self.reading.mask_orientation != "stored" or mask.decoded.has_known_orientation:
            return False
        swaps_axes = info.orientation in rotation.AXIS_SWAPPING_ORIENTATIONS
        return mask_size == info.shape if swaps_axes else info.orientation != 1

    def _check_alignment(
        self, pair: ImageMaskPair, mask: LoadedMask, mask_size: tuple[int, int], info: ImageFileInfo
    ) -> list[str]:
        """Returns an error message if the mask's size is wrong or its orientation is unknown."""
        height, width = info.shape
        if mask_size != (width, height):
            message = f"{pair.mask.path} is {mask_size[0]}×{mask_size[1]}, but its image is {width}×{height}"
            if mask_size != (height, width):
                return [f"{message}; save the mask at the image's size"]
            if info.orientation in rotation.AXIS_SWAPPING_ORIENTATIONS:
                self._hints.add(ORIENTATION_HINT)
                return [f"{message} as displayed, after its EXIF rotation"]
            return [f"{message}; only one of them is rotated"]
        is_known = self.reading.mask_orientation or mask.decoded.has_known_orientation
        if rotation.is_shape_preserving(info.orientation, info.shape) and not is_known:
            self._hints.add(ORIENTATION_HINT)
            return [f"{pair.image.path} is rotated or mirrored by its EXIF tag, and its mask may or may not be"]
        return []
