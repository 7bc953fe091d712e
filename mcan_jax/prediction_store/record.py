"""What a prediction directory stores about one image."""

import types
import unicodedata
from collections.abc import Mapping
from pathlib import PurePath
from typing import NamedTuple

from lesion_io.file_listing import get_stem
from mcan_jax.geometry.region_properties import RegionProperties
from mcan_jax.geometry.scales import Scale, convert_to_mm, resolve_scale
from mcan_jax.prediction_store.output_kinds import MASK_SUFFIX, STATE_DIRECTORY

PREDICTED, ACCEPTED, CORRECTED, UNREADABLE = "predicted", "accepted", "corrected", "unreadable"
NO_LESION = "no_lesion"  # Replaces ACCEPTED and CORRECTED if the mask is empty.
REVIEWED_STATUSES = (ACCEPTED, CORRECTED, NO_LESION)
PRESENT, MISSING, CHANGED = "present", "missing", "changed"
REMOVED_DIRECTORY = f"{STATE_DIRECTORY}/removed"


class StoredLesion(NamedTuple):
    properties: RegionProperties  # At unit spacing: see geometry.scales.
    # COCO polygons as JSON, only for a lesion that `one_lesion` excluded, since the mask does not have it.
    excluded_polygons: str | None = None


class LesionRecord(NamedTuple):
    measures: RegionProperties
    in_mask: bool


class Record(NamedTuple):
    """One image and its mask. A record that comes from a CSV row has no checksums until it is checked."""

    name: str  # The output files' path in the directory, without their suffixes.
    id: int = 0  # 0 until it is committed.
    revision: int = 0  # Of the commit that last changed it.
    needs_check: bool = False  # It was imported, and has not been compared with its files yet.
    is_removed: bool = False  # By a reviewer. Its files are in REMOVED_DIRECTORY, and no export has it.

    file: str = ""  # The image's path as it was given, or its name if it has no path.
    image_path: str = ""  # Relative to the prediction directory, so independent of the working directory.
    image_signature: str = ""  # The stat signature when it was last checked.
    image_checksum: str = ""  # Of the file's bytes.
    image_identity: str = ""  # Of its pixels, so independent of metadata.
    image_status: str = ""  # PRESENT, MISSING or CHANGED. Empty for an image with no path.
    width: int = 0
    height: int = 0
    aspect_ratio: float = 1.0  # Pixel height / width.
    ignores_dicom_scale: bool = False

    model_checksum: str = ""  # Of the weights and settings. Empty if they are unknown.
    confidence: float | None = None
    review: bool = False
    status: str = PREDICTED
    has_mask: bool = False  # False while the mask file is missing.
    mask_checksum: str = ""  # Of its pixels.
    mask_file_checksum: str = ""  # Of its bytes, which detects an edit without decoding.
    # A mask that returns to one of these, by an undo or a restored file, gets its status back.
    predicted_checksum: str = ""
    predicted_review: bool = False
    accepted_checksum: str = ""
    crop_options: str = ""  # As JSON, for rendering its crop again. Empty for the defaults.

    extras: tuple[str, ...] = ()  # The kinds of optional file that were written beside the mask.
    properties: RegionProperties = RegionProperties()  # At unit spacing.
    stored_lesions: tuple[StoredLesion, ...] = ()  # Largest first.
    scales: Mapping[str, float] = types.MappingProxyType({})  # Millimeters per pixel, by source.

    @property
    def mask(self) -> str:
        return self.name + MASK_SUFFIX

    @property
    def is_reviewed(self) -> bool:
        return self.status in REVIEWED_STATUSES

    @property
    def is_corrected(self) -> bool:
        """Whether a reviewer changed the model's mask, which includes emptying it."""
        return self.is_reviewed and self.mask_checksum != self.accepted_checksum

    @property
    def original_name(self) -> str:
        """The name without the prefix that a removed record has."""
        return self.name.removeprefix(self.removed_prefix)

    @property
    def removed_prefix(self) -> str:
        return f"{REMOVED_DIRECTORY}/{self.id}/"

    @property
    def is_image_lost(self) -> bool:
        return self.image_status in (MISSING, CHANGED)

    @property
    def scale(self) -> Scale | None:
        return resolve_scale(self.scales)

    @property
    def measures(self) -> RegionProperties:
        return convert_to_mm(self.properties, self.scale, self.aspect_ratio)

    @property
    def active_lesions(self) -> list[StoredLesion]:
        """A reviewed mask overrides the model, so it hides the excluded lesions until the review is undone."""
        return [each for each in self.stored_lesions if self.status == PREDICTED or not each.excluded_polygons]

    @property
    def lesion_count(self) -> int:
        return len(self.active_lesions)

    @property
    def lesions(self) -> tuple[LesionRecord, ...]:
        scale = self.scale
        return tuple(
            LesionRecord(convert_to_mm(properties, scale, self.aspect_ratio), not excluded_polygons)
            for properties, excluded_polygons in self.active_lesions
        )

    @property
    def input_relative_path(self) -> str:
        """The image's path in the input directory, or `file` if the record's name is not the image's stem."""
        file, name = PurePath(self.file), PurePath(self.name)
        return name.with_name(file.name).as_posix() if get_stem(file) == name.name else self.file or self.name


def fold_name(name: str) -> str:
    """Returns the key on which names conflict: some file systems ignore case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()
