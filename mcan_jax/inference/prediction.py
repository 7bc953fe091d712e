"""The result of predicting one image: its mask, lesions, measurements and renderings."""

import dataclasses
import functools
import io
from pathlib import Path

import numpy as np
from PIL import Image

from lesion_io.images.input_image import InputImage
from lesion_io.images.signed_png import encode_signed_png
from mcan_jax.geometry import crops, overlays, scales
from mcan_jax.geometry.components import Box, Component, compute_bounding_box, find_lesions, to_slices
from mcan_jax.geometry.crops import CropOptions
from mcan_jax.geometry.polygons import trace_polygons
from mcan_jax.geometry.region_properties import (
    RegionProperties,
    compute_component_properties,
    compute_region_properties,
)
from mcan_jax.geometry.scales import Scale
from mcan_jax.inference import postprocessing


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Lesion:
    """One connected lesion of a prediction.

    Attributes:
        in_mask: Whether it is part of the prediction's mask. It is False if `one_lesion` removed it.
    """

    component: Component
    in_mask: bool
    image: InputImage
    scale: Scale | None
    aspect_ratio: float  # A pixel's height divided by its width.

    @property
    def mask(self) -> np.ndarray:
        """bool [height, width], at the image's size. Each access creates a new array."""
        return self.component.to_mask()

    @functools.cached_property
    def measures(self) -> RegionProperties:
        """The lesion's size and shape."""
        properties = compute_component_properties(self.component, scales.get_unit_spacing(self.aspect_ratio))
        return scales.convert_to_mm(properties, self.scale, self.aspect_ratio)

    @functools.cached_property
    def polygons(self) -> list[list[list[float]]]:
        """The lesion's contour, in the format of `Prediction.polygons`."""
        polygons = trace_polygons(self.component.local_mask, origin=self.component.box[:2])
        return [vertices.tolist() for vertices in polygons]

    def crop(
        self,
        margin: float = crops.DEFAULT_MARGIN,
        *,
        longest_side: int | None = crops.DEFAULT_LONGEST_SIDE,
        square: bool = False,
        size: int | None = None,
    ) -> Image.Image:
        """Crops this lesion from the image. The arguments are those of `CropOptions`."""
        options = CropOptions(margin, square, size, longest_side)
        return crops.crop_box(self.image, self.component.box, self.component.image_shape, options)

    def __repr__(self) -> str:
        return f"Lesion(area={self.component.area}, box={self.component.box}, in_mask={self.in_mask})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Prediction:
    """An image's mask, and the values derived from it. A notebook displays it as the overlay.

    Attributes:
        mask: bool [height, width], at the size of the EXIF-transposed image.
        confidence: From 0 to 1. It ranks masks, and is not a probability.
        review: Whether a person should check the result: the confidence is low, or there are several lesions.
        name: The `name` argument of `predict`, or else the name of the image's file, or None.
    """

    mask: np.ndarray
    confidence: float
    review: bool
    name: str | None
    image: InputImage
    model_checksum: str
    threshold: float
    given_scale: Scale | None  # From the caller's `mm_per_pixel`.
    low_res_probability: np.ndarray  # At the model's size. It covers `viewport`, or else the whole image.
    viewport: Box | None = None  # Set only for a prompted prediction.
    excluded_probability: np.ndarray | None = None  # As in `Segmentation`.

    @property
    def path(self) -> Path | None:
        """The image's file, if it was given as a path."""
        return self.image.path

    @functools.cached_property
    def probability(self) -> np.ndarray:
        """float32 [height, width]. The mask is where it reaches the predictor's threshold."""
        if not self.viewport:
            return postprocessing.resize_probability(self.low_res_probability, shape=self.mask.shape)
        probability = np.zeros(self.mask.shape, np.float32)
        window = probability[to_slices(self.viewport)]
        window[:] = postprocessing.resize_probability(self.low_res_probability, shape=window.shape)
        return postprocessing.override_probability(probability, self.mask, threshold=self.threshold)

    @functools.cached_property
    def scale(self) -> Scale | None:
        """The scale of the millimeter measurements, from `mm_per_pixel` or from a DICOM file."""
        spacing = self.image.read_pixel_geometry().spacing
        candidates = {scales.DICOM: spacing[1] if spacing else None}
        if self.given_scale:
            candidates[self.given_scale.source] = self.given_scale.mm_per_pixel
        return scales.resolve_scale(candidates)

    @functools.cached_property
    def measures(self) -> RegionProperties:
        """The area and bounding box of the mask, with the diameter and shape of its largest lesion."""
        aspect_ratio = self.image.read_pixel_geometry().aspect_ratio
        properties = compute_region_properties(self.mask, scales.get_unit_spacing(aspect_ratio))
        return scales.convert_to_mm(properties, self.scale, aspect_ratio)

    @functools.cached_property
    def lesions(self) -> list[Lesion]:
        """Every lesion found, largest first, including those that `one_lesion` removed from the mask."""
        components = [(component, True) for component in find_lesions(self.mask)]
        if components and self.excluded_probability is not None:
            excluded_mask = postprocessing.compute_mask(
                self.excluded_probability, shape=self.mask.shape, threshold=self.threshold
            )
            components += [(component, False) for component in find_lesions(excluded_mask)]
        aspect_ratio = self.image.read_pixel_geometry().aspect_ratio
        lesions = [
            Lesion(component, in_mask, self.image, self.scale, aspect_ratio)
            for component, in_mask in components
        ]
        return sorted(lesions, key=lambda lesion: -lesion.component.area)

    @functools.cached_property
    def polygons(self) -> list[list[list[float]]]:
        """For each component, largest first, its vertices as [x, y]. Pixel (0, 0) spans from 0 to 1."""
        return [vertices.tolist() for vertices in trace_polygons(self.mask)]

    def overlay(self) -> Image.Image:
        """Returns the image with the mask's contour, at most 1,024 pixels per side."""
        return overlays.render_overlay(self.image, self.mask)

    def crop(
        self,
        margin: float = crops.DEFAULT_MARGIN,
        *,
        longest_side: int | None = crops.DEFAULT_LONGEST_SIDE,
        square: bool = False,
        size: int | None = None,
    ) -> Image.Image | None:
        """Crops the mask's bounding box from the image. The arguments are those of `CropOptions`.

        Returns:
            An RGB image. For an empty mask it is the center crop with `square` or `size`, and otherwise None.

        Example:
            >>> model.predict("lesion.jpg").crop(0.3, size=224).save("lesion_crop.jpg")
        """
        options, box = CropOptions(margin, square, size, longest_side), compute_bounding_box(self.mask)
        return crops.crop_box(self.image, box, self.mask.shape, options) if box or options.square else None

    @property
    def crop_source(self) -> str:
        """What a crop shows: "lesion", or "center" if the mask is empty."""
        return crops.get_crop_source(is_mask_empty=not self.mask.any())

    def encode_crop(self, options: CropOptions = crops.DEFAULT_CROP_OPTIONS) -> bytes:
        """Returns the crop's file as a prediction directory stores it. An empty mask gives the center crop."""
        return crops.encode_crop(self.image, self.mask, options)

    def encode_mask(self) -> bytes:
        """Returns the mask's PNG file as a prediction directory stores it."""
        return encode_signed_png(self.mask)

    def render_probability(self) -> Image.Image:
        """Returns the probabilities as an 8-bit grayscale image of the mask's size."""
        probability = self.probability if self.viewport else self.low_res_probability
        return overlays.render_probability(probability, shape=self.mask.shape)

    def __repr__(self) -> str:
        height, width = self.mask.shape
        return f"Prediction({width}×{height}, confidence={self.confidence:.2f}, review={self.review})"

    def _repr_png_(self) -> bytes:
        self.overlay().save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
