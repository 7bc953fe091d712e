"""Serializes records and images for the page, as JSON objects and JPEG files."""

import io
from typing import Any

import numpy as np
from PIL import Image

from lesion_io.images.input_image import InputImage
from mcan_jax.geometry import overlays
from mcan_jax.prediction_store.record import Record
from mcan_jax.server.review.image_repository import ImageChanges, format_image_id
from mcan_jax.storage.migrations.prediction_directory import UNCONFIRMED

THUMBNAIL_SIZE = 360
MAX_JPEG_SIZE = 65_500


def serialize_summary(record: Record) -> dict[str, Any]:
    """Returns the fields that the page holds for every image."""
    scale, measures = record.scale, record.measures
    return {
        "id": format_image_id(record),
        "name": record.original_name,
        "status": record.status,
        "confidence": record.confidence,
        "isFlagged": record.review,
        "isRemoved": record.is_removed,
        "diameter": measures.diameter,
        "diameterMm": measures.diameter_mm,
        "checksum": record.mask_checksum,
        "width": record.width,
        "height": record.height,
        "mmPerPixel": scale and scale.mm_per_pixel,
        "scaleSource": scale.source if scale else UNCONFIRMED if UNCONFIRMED in record.scales else None,
    }


def serialize_changes(changes: ImageChanges) -> dict[str, Any]:
    return {
        "isSnapshot": changes.is_snapshot,
        "hasMore": changes.has_more,
        "images": [serialize_summary(record) for record in changes.visible_records],
        "hiddenRecordIds": changes.hidden_record_ids,
        "deletedRecordIds": changes.deleted_record_ids,
    }


def render_jpeg(image: InputImage, record: Record, *, max_size: int | None) -> bytes:
    """Returns `image` EXIF-transposed, in sRGB and without metadata. `max_size` bounds its longer side."""
    return _encode_jpeg(_decode_image(image, record, max_size or MAX_JPEG_SIZE), quality=93)


def render_thumbnail(image: InputImage, record: Record, mask: np.ndarray | None) -> bytes:
    thumbnail = _decode_image(image, record, THUMBNAIL_SIZE)
    if mask is not None:
        overlays.draw_contour(thumbnail, Image.fromarray(mask))
    return _encode_jpeg(thumbnail, quality=85)


def _decode_image(image: InputImage, record: Record, max_size: int) -> Image.Image:
    factor = min(1, max_size / max(record.width, record.height, 1))
    size = max(1, round(factor * record.width)), max(1, round(factor * record.height))
    return image.decode_region((0, 0, 1, 1), size)


def _encode_jpeg(image: Image.Image, *, quality: int) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
    return buffer.getvalue()
