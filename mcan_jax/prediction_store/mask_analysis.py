"""Decodes a stored mask, and computes the measurements and polygons that the database keeps for it."""

import json
import zlib
from pathlib import Path

import numpy as np

from lesion_io.errors import AmbiguousMasksError, DataError
from lesion_io.file_listing import SourceFile
from lesion_io.masks.mask_reader import MaskReader
from mcan_jax.geometry.components import Component, find_lesions
from mcan_jax.geometry.polygons import trace_polygons
from mcan_jax.geometry.region_properties import (
    RegionProperties,
    compute_component_properties,
    compute_lesion_properties,
    compute_region_properties,
)
from mcan_jax.geometry.scales import get_unit_spacing
from mcan_jax.inference.prediction import Prediction
from mcan_jax.prediction_store.record import StoredLesion

CocoPolygons = list[list[float]]


def decode_mask(content: bytes, path: Path) -> np.ndarray:
    """Decodes a mask file that any editor may have saved. `path` is only for error messages."""
    file = SourceFile(path, stat_signature="", read=lambda: content)
    try:
        return MaskReader([file]).read(file).to_array()
    except AmbiguousMasksError:
        raise DataError(f"{path} has ambiguous pixel values: the lesion must be white on black") from None


def measure_mask(mask: np.ndarray, aspect_ratio: float) -> tuple[RegionProperties, list[StoredLesion]]:
    """Returns the properties of the whole mask and of each lesion, at unit spacing."""
    spacing = get_unit_spacing(aspect_ratio)
    lesions = compute_lesion_properties(mask, spacing)
    is_one_region = bool(lesions) and lesions[0].area == np.count_nonzero(mask)
    properties = lesions[0] if is_one_region else compute_region_properties(mask, spacing)
    return properties, [StoredLesion(each) for each in lesions]


def measure_excluded_lesions(prediction: Prediction, aspect_ratio: float) -> tuple[StoredLesion, ...]:
    """Returns the lesions that `one_lesion` left out of the mask of `prediction`."""
    if prediction.excluded_probability is None:  # Saves labeling the full-size mask.
        return ()
    return tuple(
        StoredLesion(
            compute_component_properties(lesion.component, get_unit_spacing(aspect_ratio)),
            json.dumps(trace_coco_polygons(lesion.component)),
        )
        for lesion in prediction.lesions
        if not lesion.in_mask
    )


def encode_coco_polygons(mask: np.ndarray) -> bytes:
    """Returns the value for the `polygon_cache` table: a line of JSON for each lesion, compressed."""
    lines = "\n".join(json.dumps(trace_coco_polygons(lesion)) for lesion in find_lesions(mask))
    return zlib.compress(lines.encode())


def trace_coco_polygons(component: Component) -> CocoPolygons:
    return [each.ravel().tolist() for each in trace_polygons(component.local_mask, origin=component.box[:2])]
