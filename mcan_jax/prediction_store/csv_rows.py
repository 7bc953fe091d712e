"""The columns of predictions.csv and lesions.csv, and their cells for a record or a prediction."""

from typing import Any

from mcan_jax.geometry.crops import CROP_SOURCE_COLUMN, get_crop_source
from mcan_jax.geometry.region_properties import RegionProperties
from mcan_jax.inference.prediction import Prediction
from mcan_jax.prediction_store.image_matching import get_output_name
from mcan_jax.prediction_store.output_kinds import CROP_KINDS, MASK_SUFFIX
from mcan_jax.prediction_store.record import PREDICTED, UNREADABLE, Record
from mcan_jax.storage.migrations.prediction_directory import UNCONFIRMED

_MEASUREMENT_COLUMNS = (*RegionProperties._fields, "status", "mm_per_pixel", "scale_source")
COLUMNS = (
    *("file", "mask", "confidence", "review", "width", "height"),
    *(*_MEASUREMENT_COLUMNS, "lesion_count", "image_status", CROP_SOURCE_COLUMN),
)
LESION_COLUMNS = ("file", "mask", "lesion", "in_mask", *_MEASUREMENT_COLUMNS, "image_status")
CONFIDENCE_DIGITS = 4
CsvRow = tuple[Any, ...]


def format_row(record: Record) -> CsvRow:
    """Returns the cells of `record` in the order of COLUMNS."""
    is_readable = record.status != UNREADABLE
    has_crop = is_readable and any(kind in record.extras for kind in CROP_KINDS.values())
    return (
        *(
            record.file,
            record.mask,
            record.confidence,
            _format_bool(record.review),
            record.width,
            record.height,
        ),
        *(record.measures if is_readable else [None] * len(RegionProperties._fields)),
        *(record.status, *_format_scale(record), record.lesion_count if is_readable else None),
        record.image_status,
        get_crop_source(is_mask_empty=not record.properties.area) if has_crop else None,
    )


def format_lesion_rows(record: Record) -> list[CsvRow]:
    """Returns one row for each lesion of `record`, in the order of LESION_COLUMNS."""
    last_cells = record.status, *_format_scale(record), record.image_status
    return [
        (record.file, record.mask, number, _format_bool(lesion.in_mask), *lesion.measures, *last_cells)
        for number, lesion in enumerate(record.lesions, start=1)
    ]


def format_prediction(prediction: Prediction, *, has_crop: bool = False) -> dict[str, Any]:
    """Returns the cells that saving `prediction` would give, by column, except image_status."""
    height, width = prediction.mask.shape
    mask_name = get_output_name(prediction.image, prediction.name).rpartition("/")[2] + MASK_SUFFIX
    cells = (
        *(prediction.name or "", mask_name, round(prediction.confidence, CONFIDENCE_DIGITS), prediction.review),
        *(width, height, *prediction.measures, PREDICTED, *(prediction.scale or (None, None))),
        *(len(prediction.lesions), prediction.crop_source if has_crop else None),
    )
    return dict(zip((name for name in COLUMNS if name != "image_status"), cells, strict=True))


def format_prediction_lesions(prediction: Prediction) -> list[dict[str, Any]]:
    return [
        {"lesion": number, "in_mask": lesion.in_mask} | lesion.measures._asdict()
        for number, lesion in enumerate(prediction.lesions, start=1)
    ]


def _format_scale(record: Record) -> tuple[float | None, str | None]:
    if scale := record.scale:
        return scale
    return (record.scales[UNCONFIRMED], UNCONFIRMED) if UNCONFIRMED in record.scales else (None, None)


def _format_bool(value: bool) -> str:
    return "true" if value else "false"
