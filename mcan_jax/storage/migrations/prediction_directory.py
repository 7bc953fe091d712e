"""Reads the prediction directories of releases 0.2.0 and 0.3.0, for import into the SQLite database.

| Release | What it stored                                                                                  |
|---------|-------------------------------------------------------------------------------------------------|
| 0.2.0   | predictions.csv alone, without COLUMNS_SINCE_0_3                                                |
| 0.3.0   | .mcan/records.json, .mcan/pending.json during a commit, and shared scales in .mcan/review.json  |

Neither had the status no_lesion. A reviewed, empty mask gets it when the store first measures that mask.
"""

import contextlib
import json
import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lesion_io.filesystem import compute_file_checksum, read_optional_bytes
from lesion_io.images import dicom

RECORDS_FILE, PENDING_FILE, REVIEW_FILE = ".mcan/records.json", ".mcan/pending.json", ".mcan/review.json"
COLUMNS_SINCE_0_3 = frozenset({"asymmetry", "area_mm2", "diameter_mm", "status"})
COLUMNS_SINCE_SQLITE = frozenset({"mm_per_pixel", "scale_source", "lesion_count", "image_status"})
# The source of a 0.3.0 scale that may not belong to its image. It is shown, but measures nothing.
UNCONFIRMED = "unconfirmed"
_FIELD_NAMES = {
    "photo_path": "image_path",
    "photo_stamp": "image_signature",
    "photo_checksum": "image_checksum",
    "model": "model_checksum",
} | {name: name for name in ("name", "file", "width", "height", "confidence", "review", "status")}
StoredFields = dict[str, Any]
ImageSize = tuple[int, int]  # The long side, then the short side.
log = logging.getLogger(__name__)


class LegacyDirectory(NamedTuple):
    records: list[StoredFields]  # Keyword arguments of prediction_store.record.Record.
    user_cells: dict[str, dict[str, str]]  # By record name, then by heading.
    shared_scales: dict[ImageSize, float]


def has_json_records(directory: Path) -> bool:
    return (directory / RECORDS_FILE).exists() or (directory / PENDING_FILE).exists()


def read_json_records(directory: Path) -> LegacyDirectory:
    """Reads a 0.3.0 directory. If its records are corrupt, it returns none, and the CSV file is used."""
    try:
        stored, user_cells = _read_records_file(directory / RECORDS_FILE)
        # An interrupted commit holds for each record whose mask was written.
        for name, fields in _read_records_file(directory / PENDING_FILE)[0].items():
            mask_file = read_optional_bytes(directory / f"{name}_segmentation.png")
            if fields["mask_file_checksum"] == compute_file_checksum(mask_file):
                stored[name] = fields
        records = [_convert_record(fields, directory) for fields in stored.values()]
    except ValueError, KeyError, TypeError:
        log.warning("%s is corrupt, so the records are rebuilt from predictions.csv.", directory / RECORDS_FILE)
        records, user_cells = [], {}
    return LegacyDirectory(records, user_cells, _convert_shared_scales(directory, records))


def archive_json_records(directory: Path) -> None:
    """Renames the 0.3.0 files after their import, so that no later rebuild takes them for current."""
    for path in (directory / PENDING_FILE, directory / RECORDS_FILE):
        with contextlib.suppress(FileNotFoundError):
            path.replace(path.with_suffix(".0.3.0.json"))


def list_absent_columns(headings: Collection[str]) -> frozenset[str]:
    """Returns the current columns that the release which wrote `headings` lacked. These are users'."""
    if len(COLUMNS_SINCE_SQLITE.difference(headings)) <= 1:  # The user may have deleted one.
        return frozenset()
    return (
        COLUMNS_SINCE_SQLITE
        if COLUMNS_SINCE_0_3.issubset(headings)
        else COLUMNS_SINCE_SQLITE | COLUMNS_SINCE_0_3
    )


def convert_row_scale(file: str, area: float | None, area_mm2: float | None) -> dict[str, float]:
    """Returns the scales, by source, of a 0.3.0 CSV row that has no record."""
    return _classify_scale(math.sqrt(area_mm2 / area), Path(file)) if area and area_mm2 else {}


def _read_records_file(path: Path) -> tuple[dict[str, StoredFields], dict[str, dict[str, str]]]:
    if (content := read_optional_bytes(path)) is None:
        return {}, {}
    document = json.loads(content)
    return {fields["name"]: fields for fields in document["records"]}, document["notes"]


def _convert_record(fields: StoredFields, directory: Path) -> StoredFields:
    mask_checksum, status = fields["mask_checksum"].replace(" ", "-"), fields["status"]
    is_predicted = status == "predicted"
    scales: dict[str, float] = {}
    if spacing := fields["spacing"]:
        mm_per_pixel = spacing[0] if spacing[0] == spacing[1] else math.sqrt(spacing[0] * spacing[1])
        image_path = directory / fields["photo_path"] if fields["photo_path"] else Path(fields["file"])
        scales = (
            {"manual": mm_per_pixel} if fields["has_own_scale"] else _classify_scale(mm_per_pixel, image_path)
        )
    return {new: fields[old] for old, new in _FIELD_NAMES.items()} | {
        "image_status": "present" if fields["file"] else "",
        "image_signature": "",  # So that the image is read once, for its identity and its DICOM calibration.
        "has_mask": True,
        "mask_checksum": mask_checksum,
        "predicted_checksum": mask_checksum if is_predicted else fields["predicted_checksum"].replace(" ", "-"),
        "predicted_review": fields["review"] if is_predicted else fields["predicted_review"],
        "accepted_checksum": mask_checksum if status == "accepted" else "",
        "extras": tuple(fields["extras"]),
        "scales": scales,
    }


def _classify_scale(mm_per_pixel: float, image_path: Path) -> dict[str, float]:
    """0.3.0 did not store whether a scale was a command's or a DICOM Pixel Spacing, calibrated or not."""
    try:
        with image_path.open("rb") as file:
            is_dicom = dicom.is_dicom(file.read(dicom.HEADER_BYTES))
    except OSError:
        suffix = image_path.suffix.lower()[1:]
        may_be_dicom = image_path.name and (suffix in ("dcm", "dicom", "") or suffix.isdigit())
        return {UNCONFIRMED if may_be_dicom else "command": mm_per_pixel}
    if is_dicom and math.isclose(_read_stated_spacing(image_path), mm_per_pixel, rel_tol=1e-4):
        return {}  # The store reads it again, and uses it only if it is calibrated.
    return {"command": mm_per_pixel}


def _read_stated_spacing(path: Path) -> float:
    """Returns the geometric mean of a DICOM file's Pixel Spacing, or 0."""
    import pydicom  # Slow to import.

    with contextlib.suppress(Exception):  # pydicom raises many types.
        row_spacing, column_spacing = pydicom.dcmread(path, stop_before_pixels=True).PixelSpacing
        return math.sqrt(row_spacing * column_spacing)
    return 0


def _convert_shared_scales(directory: Path, records: list[StoredFields]) -> dict[ImageSize, float]:
    """Returns the scales of review.json by size, and removes their per-image copies from `records`.

    0.3.0 applied the scale "any" to all sizes, and did not store on which it was measured. If it reached
    several, it is wrong for some, so it becomes UNCONFIRMED for all.
    """
    scale_for_any_size, shared_scales = None, {}
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        for key, value in json.loads(read_optional_bytes(directory / REVIEW_FILE) or b"")["scales"].items():
            if key == "any":
                scale_for_any_size = float(value)
            else:
                long_side, short_side = map(int, key.split("x"))
                shared_scales[long_side, short_side] = float(value)

    reached = [each for each in records if scale_for_any_size in each["scales"].values()]
    reached = [each for each in reached if _get_size(each) not in shared_scales]
    # A DICOM file with a Pixel Spacing does not count as a second camera: its own scale was overwritten.
    sizes = {_get_size(each) for each in reached if not _has_stated_spacing(directory / each["image_path"])}
    if scale_for_any_size and len(sizes) == 1:
        shared_scales[sizes.pop()] = scale_for_any_size
    elif sizes:
        log.warning(
            "The shared scale of %g mm per pixel in %s reached images of %d sizes, so it may be wrong. "
            "Their rows have scale_source=unconfirmed and no millimeters until you set the scale again.",
            *(scale_for_any_size, directory, len(sizes)),
        )
    for record in records:
        scales = record["scales"]
        if "command" in scales and scales["command"] == shared_scales.get(_get_size(record)):
            del scales["command"]
        elif "command" in scales and scales["command"] == scale_for_any_size:
            scales[UNCONFIRMED] = scales.pop("command")
    return shared_scales


def _has_stated_spacing(path: Path) -> bool:
    return path.is_file() and _read_stated_spacing(path) > 0


def _get_size(record: Mapping[str, Any]) -> ImageSize:
    return max(record["width"], record["height"]), min(record["width"], record["height"])
