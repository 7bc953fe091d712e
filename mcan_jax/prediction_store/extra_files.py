"""Encodes the optional files beside a mask: overlays, crops, probability maps and labelme polygons."""

import numpy as np

from lesion_io.images.input_image import InputImage
from lesion_io.images.signed_png import encode_signed_png
from mcan_jax.geometry import overlays
from mcan_jax.geometry.crops import DEFAULT_CROP_OPTIONS, CropOptions, encode_crop
from mcan_jax.geometry.polygons import trace_pixel_polygons
from mcan_jax.inference.prediction import Prediction
from mcan_jax.prediction_store.output_files import encode_signed_json
from mcan_jax.prediction_store.output_kinds import CROP_KINDS

LESION_LABEL = "lesion"
LABELME_FORMAT_VERSION = "5.0.1"


def encode_labelme(mask: np.ndarray, *, image_path: str) -> bytes:
    """Returns a labelme file that refers to its image by `image_path`, relative to the file's directory."""
    shapes = [
        {"label": LESION_LABEL, "points": each.tolist(), "group_id": None, "shape_type": "polygon", "flags": {}}
        for each in trace_pixel_polygons(mask)
    ]
    height, width = mask.shape
    image = {"imagePath": image_path, "imageData": None, "imageHeight": height, "imageWidth": width}
    return encode_signed_json({"version": LABELME_FORMAT_VERSION, "flags": {}, "shapes": shapes} | image)


def encode_extra_image(
    kind: str,
    mask: np.ndarray,
    image: InputImage | None,
    prediction: Prediction | None,
    crop: CropOptions = DEFAULT_CROP_OPTIONS,
) -> bytes | None:
    """Returns the file of `kind`, or None if its input is unavailable or `crop` has the other format."""
    if kind == "probability":
        return encode_signed_png(prediction.render_probability()) if prediction else None
    if not image:
        return None
    if kind == "overlays":
        return encode_signed_png(overlays.render_overlay(image, mask))
    return encode_crop(image, mask, crop) if kind == CROP_KINDS[crop.format] else None
