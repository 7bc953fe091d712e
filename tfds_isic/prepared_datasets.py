"""Names, records and lookup of prepared datasets.

A prepared dataset is named by a hash of its inputs, and its examples are never rewritten. Changed files get a
new directory, so a run that is reading the old one is not affected.
"""

import contextlib
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from lesion_io.errors import DataError
from lesion_io.filesystem import read_optional_bytes, write_text_atomic

RECORD_NAME = "copy.json"
# One line for each source signature that is known to give the examples in this directory.
SIGNATURES_NAME = "source_signatures.txt"
READING_CHOICES = {"mask_orientation": ("", "displayed", "stored"), "unannotated": ("skip", "empty")}
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """Options for reading a source. They are the fields of config.data with the same names.

    Attributes:
        images: The path pattern of the images, such as scans/{id}.jpg.
        masks: The path pattern of the masks or annotations.
        lesion_value: The mask value, color or annotation label of the lesion.
        mask_orientation: Whether masks were drawn on EXIF-rotated images as "displayed" or as "stored".
        unannotated: Whether to "skip" an image with no COCO or YOLO annotation, or give it an "empty" mask.
    """

    images: str = ""
    masks: str = ""
    lesion_value: str = ""
    mask_orientation: str = ""
    unannotated: str = "skip"

    def __post_init__(self) -> None:
        for name, choices in READING_CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise DataError(f"data.{name} must be {' or '.join(filter(None, choices))}, not '{value}'.")

    def to_dict(self) -> dict[str, str]:
        """Returns the values that are hashed and stored. An option at its default must not change a name."""
        values = {"images": self.images, "masks": self.masks, "lesion_value": self.lesion_value}
        if self.mask_orientation:
            values["mask_orientation"] = self.mask_orientation
        if self.unannotated != "skip":
            values["unannotated"] = self.unannotated
        return values


@dataclasses.dataclass(frozen=True)
class PreparedDataset:
    """The record of one prepared dataset: its inputs, and the hash in its name."""

    source: str
    name_hash: str
    image_size: int
    file_format: str
    fold: str = ""
    reading: Reading = dataclasses.field(default_factory=Reading)

    def get_config_name(self, variant: str) -> str:
        """Returns its TFDS builder config name, which is also its directory name."""
        return f"{variant}_{self.image_size}_{self.file_format}_{self.name_hash}"

    def has_same_options(self, other: PreparedDataset) -> bool:
        """Returns whether the two differ at most in their source and its files."""
        return dataclasses.replace(other, source=self.source, name_hash=self.name_hash) == self


def save_record(directory: Path, prepared: PreparedDataset, *, source_signature: str) -> None:
    """Marks `directory` as the most recently used, and records its source's path and `source_signature`."""
    fields = dataclasses.asdict(prepared) | {"reading": prepared.reading.to_dict()}
    fields["stamp"] = fields.pop("name_hash")
    with contextlib.suppress(OSError):  # Prepared data may be read-only.
        write_text_atomic(directory / RECORD_NAME, json.dumps(fields))
        signatures = read_source_signatures(directory)
        if source_signature and source_signature not in signatures:
            write_text_atomic(directory / SIGNATURES_NAME, "\n".join([*signatures, source_signature]))


def find_prepared_datasets(dataset_dir: Path, *, variant: str, version: str) -> dict[Path, PreparedDataset]:
    """Returns the complete prepared datasets by directory, most recently used first."""
    paths = dataset_dir.glob(f"{variant}_*/{version}/{RECORD_NAME}")
    datasets = {}
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            fields = json.loads(path.read_text())
            name_hash, reading = fields.pop("stamp"), Reading(**fields.pop("reading", {}))
            datasets[path.parent] = PreparedDataset(**fields, name_hash=name_hash, reading=reading)
        except OSError, ValueError, TypeError, AttributeError, KeyError, DataError:
            log.warning("%s is corrupt. To repair it, set data.source to that dataset's source.", path)
    return datasets


def read_source_signatures(directory: Path) -> list[str]:
    return (read_optional_bytes(directory / SIGNATURES_NAME) or b"").decode(errors="replace").split()


def read_contents(directory: Path) -> tuple[dict[str, int], dict[str, Any]]:
    """Returns the example count of each split and the TFDS metadata. Both are empty if a file is corrupt."""
    try:
        splits = json.loads((directory / "dataset_info.json").read_bytes())["splits"]
        counts = {split["name"]: sum(map(int, split["shardLengths"])) for split in splits}
        return counts, dict(json.loads((directory / "metadata.json").read_bytes()))
    except OSError, ValueError, TypeError, KeyError:
        return {}, {}
