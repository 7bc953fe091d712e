"""Groups the scored images by data source, by diagnosis, or by a column of a user's table (`--by`)."""

import collections
import logging
import math
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

from lesion_io.errors import DataError, UserError
from mcan_jax.data.dataset import Dataset
from mcan_jax.data.sources import DATASETS
from tfds_isic.metadata.diagnoses import download_diagnoses, find_diagnoses
from tfds_isic.metadata.image_tables import read_column

IdsByGroup = dict[str, list[str]]  # In the order of a result table's rows.
DIAGNOSIS = "diagnosis"
UNKNOWN_GROUP, UNLISTED_GROUP = "(unknown)", "(not in the table)"
MAX_GROUPS = 50
log = logging.getLogger(__name__)


def group_by_source(dataset: Dataset, ids: Sequence[str]) -> IdsByGroup:
    """Returns the non-empty group of each data source, or {} if `dataset` has a single source."""
    if len(dataset.source_titles) == 1:
        return {}
    groups = {
        title: [id for id in ids if dataset.get_source_title(id) == title] for title in dataset.source_titles
    }
    return {title: group_ids for title, group_ids in groups.items() if group_ids}


def group_by_columns(
    column_specs: Sequence[str], ids: Sequence[str], dataset: Dataset, dataset_names: Sequence[str]
) -> dict[str, IdsByGroup]:
    """Returns the groups of each column, by column name.

    Args:
        column_specs: Each is "FILE:COLUMN" or "diagnosis". If there are none, the published diagnoses are
            used, provided that they are on disk and cover most images.
        ids: The ids of the scored images.
        dataset: The scored dataset.
        dataset_names: The keys of DATASETS whose diagnosis tables may be downloaded.
    """
    if not column_specs:
        diagnoses = _find_local_diagnoses(ids, dataset)
        return {DIAGNOSIS: group_by_value(diagnoses, ids)} if len(diagnoses) > len(set(ids)) / 2 else {}
    groups_by_column: dict[str, IdsByGroup] = {}
    for spec in dict.fromkeys(column_specs):
        if spec == DIAGNOSIS:
            column, values = DIAGNOSIS, _load_diagnoses(ids, dataset, dataset_names)
        else:
            path, column = parse_column_spec(spec)
            if not (values := read_column(path, column, ids)):
                raise UserError(f"{path} has no row for any of the scored images, such as {min(ids)}.")
        if column in groups_by_column:
            column = f"{column} ({len(groups_by_column) + 1})"
        groups_by_column[column] = group_by_value(values, ids)
    return groups_by_column


def parse_column_spec(spec: str) -> tuple[Path, str]:
    """Splits "FILE:COLUMN" at the last colon that follows an existing file. Both parts may contain colons."""
    colon_indices = [index for index, character in enumerate(spec) if character == ":"]
    for index in reversed(colon_indices):
        path, column = Path(spec[:index]).expanduser(), spec[index + 1 :].strip()
        if column and path.is_file():
            return path, column
    file, _, column = spec.rpartition(":")
    usage = "--by takes FILE:COLUMN, as in --by=diagnoses.csv:diagnosis"
    if file and column.strip() and not Path(spec).expanduser().is_file():
        raise UserError(f"There is no file {file}. {usage}.")
    raise UserError(f"{usage}, or {DIAGNOSIS}, but got '{spec}'.")


def group_by_value(values: Mapping[str, str], ids: Sequence[str]) -> IdsByGroup:
    """Partitions `ids` by `values[id]`. Equivalent values form one group, with the most frequent spelling."""
    spellings: dict[str, str] = {}
    for value, _ in collections.Counter(sorted(values.values())).most_common():
        spellings.setdefault(_normalize_value(value), value)
    ids_by_value = collections.defaultdict(list)
    for id in sorted(set(ids)):
        if values.get(id):
            ids_by_value[spellings[_normalize_value(values[id])]].append(id)
    is_numeric = all(math.isfinite(_parse_number(value)) for value in ids_by_value)
    sorted_values = (
        sorted(ids_by_value, key=_parse_number) if is_numeric else sorted(ids_by_value, key=str.casefold)
    )
    groups = {value: ids_by_value[value] for value in sorted_values}
    if len(groups) > MAX_GROUPS:
        groups = _merge_into_quartiles(groups) if is_numeric else _merge_rare_groups(groups)
    for id in sorted(set(ids)):
        if not values.get(id):
            groups.setdefault(UNKNOWN_GROUP if id in values else UNLISTED_GROUP, []).append(id)
    return groups


def _normalize_value(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().rstrip(".")


def _parse_number(text: str) -> float:
    """Accepts a decimal comma, as spreadsheets write in many locales. Returns NaN for any other text."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _merge_into_quartiles(groups: IdsByGroup) -> IdsByGroup:
    """Merges sorted numeric `groups` into ranges that each have about a quarter of the images."""
    counts = np.array([len(ids) for ids in groups.values()])
    quartiles = 4 * (counts.cumsum() - counts) // counts.sum()
    values_by_quartile = collections.defaultdict(list)
    for value, quartile in zip(groups, quartiles, strict=True):
        values_by_quartile[quartile].append(value)
    return {
        f"{values[0]} to {values[-1]}": [id for value in values for id in groups[value]]
        for values in values_by_quartile.values()
    }


def _merge_rare_groups(groups: IdsByGroup) -> IdsByGroup:
    rare_values = set(sorted(groups, key=lambda value: -len(groups[value]))[MAX_GROUPS - 1 :])
    frequent_groups = {value: ids for value, ids in groups.items() if value not in rare_values}
    rare_ids = [id for value in rare_values for id in groups[value]]
    return frequent_groups | {f"({len(rare_values)} other values)": rare_ids}


def _load_diagnoses(ids: Sequence[str], dataset: Dataset, dataset_names: Sequence[str]) -> dict[str, str]:
    """Returns the published diagnosis of each id, and downloads the tables if any is missing."""
    directories = _get_search_directories(dataset)
    if find_diagnoses(ids, directories).keys() != set(ids):
        for name in dataset_names:
            download_diagnoses(
                DATASETS[name][0].lower(), directories, output_directory=_get_download_directory()
            )
    if diagnoses := find_diagnoses(ids, directories):
        return diagnoses
    raise UserError(
        f"No published table in {dataset.source} lists these images. Add PH2_dataset.txt, HAM10000_metadata, "
        "Kaggle's GroundTruth.csv for HAM10000, or the Part3_GroundTruth.csv files of ISIC 2016 or 2017. Or "
        "pass your own table as --by=FILE:COLUMN."
    )


def _find_local_diagnoses(ids: Sequence[str], dataset: Dataset) -> dict[str, str]:
    """Logs a read error instead of raising it, because the user did not request these groups."""
    try:
        return find_diagnoses(ids, _get_search_directories(dataset))
    except (DataError, OSError) as error:
        log.warning("Skipping the scores by diagnosis: %s", error)
        return {}


def _get_search_directories(dataset: Dataset) -> list[Path]:
    return [*dataset.source_directories, _get_download_directory()]


def _get_download_directory() -> Path:
    return Path(tfds.core.constants.DATA_DIR, "downloads", "manual").expanduser()
