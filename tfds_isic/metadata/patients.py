"""Reads the optional table that assigns images to patients or lesions, and checks splits against it."""

import collections
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from lesion_io.errors import DataError
from tfds_isic.manifest import Manifest
from tfds_isic.metadata import image_tables
from tfds_isic.metadata.image_tables import ID_SUFFIX_PATTERN, TableColumn, find_columns
from tfds_isic.splitting import Splitting


class HeadingPatterns(NamedTuple):
    """The patterns of each column's heading, in order of preference."""

    image: tuple[str, ...]
    patient: tuple[str, ...]
    lesion: tuple[str, ...]


# Release 0.2.0 recognized only these, and its runs must get the same splits when they resume.
LEGACY_HEADINGS = HeadingPatterns(
    image_tables.COMMON_IMAGE_HEADINGS, ("patientid", "patient"), ("lesionid", "lesion")
)
HEADINGS = HeadingPatterns(
    image_tables.IMAGE_HEADINGS,
    (
        *LEGACY_HEADINGS.patient,
        f"(id)?(patient|pat|pt|subject|subj|participant|person){ID_SUFFIX_PATTERN}",
        "pid",
        "mrn",
    ),
    (*LEGACY_HEADINGS.lesion, f"(id)?lesion{ID_SUFFIX_PATTERN}"),
)
UNKNOWN_VALUES = (*image_tables.MISSING_VALUES, "none", "unknown", "-", "-1", "?")


def resolve_groups(manifest: Manifest, splitting: Splitting, *, regenerates_splits: bool) -> dict[str, str]:
    """Returns each id's group, from `splitting.groups` or else `manifest`, and notes any leak."""
    groups = manifest.groups
    if splitting.groups:
        is_legacy_run = splitting.duplicate_search == "upright"
        groups = read_groups(Path(splitting.groups), manifest, legacy_headings=is_legacy_run)
    regenerated = manifest.generated_splits if regenerates_splits else ()
    if splitting.folds:
        if manifest.splits.get("test") and "test" not in regenerated:
            manifest.notes.append("The folds exclude the predefined test split.")
    elif groups and (leaked_ids := _find_leaked_groups(manifest, groups, regenerated)):
        manifest.notes.append(
            f"{len(leaked_ids)} patients or lesions, such as that of {leaked_ids[0]}, are in more than one "
            "split, which biases the scores upward."
        )
    return groups


def read_groups(path: Path, manifest: Manifest, *, legacy_headings: bool = False) -> dict[str, str]:
    """Reads the table, and adds to `manifest.notes` which columns gave how many groups.

    Args:
        path: A CSV file with one row per image, and a column of patients, of lesions, or both.
        manifest: The images to look up.
        legacy_headings: Whether to recognize only the headings of release 0.2.0, for a run that it started.

    Returns:
        The group of each id, which is empty if its patient and lesion are unknown.

    Example:
        >>> read_groups(Path("patients.csv"), manifest)
        {'a': 'patient p1', 'b': 'patient p1', 'c': ''}
    """
    ids = {pair.id for pair in manifest.pairs}
    headings = LEGACY_HEADINGS if legacy_headings else HEADINGS
    columns = _read_columns(path, headings)
    images = image_tables.select_image_column(columns, ids, headings.image)
    rows = image_tables.find_rows(ids, images)
    if missing := sorted(ids - rows.keys()):
        raise DataError(
            f"{path} has no row for {len(missing)} images, such as {missing[0]}, in its column "
            f"'{images.heading}'. Add a row for each, with an empty cell if its patient is unknown."
        )
    patients, lesions = (_select_group_column(columns, each) for each in (headings.patient, headings.lesion))
    row_groups, groups = _assign_row_groups(patients, lesions), {}
    for id in sorted(ids):
        groups[id], *others = {row_groups[row] for row in rows[id]}
        if others:
            raise DataError(f"{path} puts {id} in two groups. Keep one of its rows.")
    if ids and not any(groups.values()) and not legacy_headings:
        raise DataError(
            f"{path} names no patient or lesion for any of the images. Fill in its column "
            f"'{find_columns(columns, headings.patient + headings.lesion)[0].heading}', or unset data.groups."
        )
    used_headings = [column.heading for column in (images, patients, lesions) if column.heading]
    manifest.notes.append(_describe_groups(path, groups, used_headings, columns))
    return groups


def _find_leaked_groups(
    manifest: Manifest, groups: Mapping[str, str], regenerated: Collection[str]
) -> list[str]:
    """Returns one id of each group that is in several splits. The `regenerated` splits count as train."""
    ids_by_group: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for split, pairs in manifest.splits.items():
        for pair in pairs:
            ids_by_group[groups[pair.id]]["train" if split in regenerated else split] = pair.id
    return [max(ids.values()) for group, ids in ids_by_group.items() if group and len(ids) > 1]


def _read_columns(path: Path, headings: HeadingPatterns) -> list[TableColumn]:
    def is_header(columns: list[TableColumn]) -> bool:
        return bool(
            find_columns(columns, headings.image) and find_columns(columns, headings.patient + headings.lesion)
        )

    if columns := image_tables.read_columns(path, is_header=is_header):
        return columns
    raise DataError(f"{path} needs a header with the columns image_id, and patient_id or lesion_id.")


def _select_group_column(columns: list[TableColumn], patterns: tuple[str, ...]) -> TableColumn:
    """Returns the first matching column with any known value, in lower case, or else a blank column."""
    for heading, cells in find_columns(columns, patterns):
        values = ["" if cell in UNKNOWN_VALUES else cell for cell in map(str.casefold, cells)]
        if any(values):
            return TableColumn(heading, values)
    return TableColumn("", [""] * len(columns[0].cells))


def _assign_row_groups(patients: TableColumn, lesions: TableColumn) -> list[str]:
    """Groups by patient, since lesion numbers may restart for each. Any row of a lesion may name it."""
    patients_by_lesion = collections.defaultdict(set)
    for patient, lesion in zip(patients.cells, lesions.cells, strict=True):
        if patient and lesion:
            patients_by_lesion[lesion].add(patient)
    groups = []
    for patient, lesion in zip(patients.cells, lesions.cells, strict=True):
        candidates = {patient} if patient else patients_by_lesion[lesion]
        if len(candidates) == 1:
            groups.append(f"patient {min(candidates)}")
        else:
            groups.append(f"lesion {lesion}" if lesion else "")
    return groups


def _describe_groups(
    path: Path, groups: Mapping[str, str], used_headings: list[str], columns: list[TableColumn]
) -> str:
    known = [group for group in groups.values() if group]
    headings = ", ".join(map(repr, used_headings))
    text = f"{path}: the columns {headings} put {len(known)} images in {len(set(known))} groups."
    if len(known) < len(groups):
        text += f" The other {len(groups) - len(known)} have no known patient or lesion."
    if unused := [
        repr(heading) if any(cells) else f"{heading!r} (empty)"
        for heading, cells in columns
        if heading and heading not in used_headings
    ]:
        text += f" Not used: {', '.join(unused)}."
    return text
