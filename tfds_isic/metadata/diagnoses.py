"""Reads the diagnosis tables that are published with ISIC 2016 and 2017, PH2 and HAM10000."""

import logging
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from lesion_io.errors import DataError, format_bullet_list
from lesion_io.filesystem import write_atomic
from tfds_isic.metadata import image_tables

PH2_CODES = {"0": "common nevus", "1": "atypical nevus", "2": "melanoma"}
HAM10000_CODES = {
    "akiec": "actinic keratosis or Bowen's disease",
    "bcc": "basal cell carcinoma",
    "bkl": "benign keratosis",
    "df": "dermatofibroma",
    "mel": "melanoma",
    "nv": "nevus",
    "vasc": "vascular lesion",
}
# Dataverse offers the table in each of these forms.
HAM10000_TABLE_NAMES = ("HAM10000_metadata.csv", "HAM10000_metadata.tab", "HAM10000_metadata")
KAGGLE_TABLE_NAME = "GroundTruth.csv"  # The one-hot table in Kaggle's copy of HAM10000 with masks.
log = logging.getLogger(__name__)


def _read_isic2016(path: Path, ids: Collection[str]) -> dict[str, str]:
    """The tables have no header. The training table has words, and the test table 0.0 or 1.0."""
    columns = image_tables.read_columns(
        path, is_header=lambda row: len(row) == 2 and row[0].heading.startswith("ISIC_")
    )
    if len(columns) != 2:
        raise DataError(f"{path} is not the challenge's table. Download it again.")
    images, labels = ([column.heading, *column.cells] for column in columns)
    names = {"0": "benign", "1": "malignant"}
    return {id: names.get(label[:1], label) for id, label in zip(images, labels, strict=True) if id in ids}


def _read_isic2017(path: Path, ids: Collection[str]) -> dict[str, str]:
    """The tables have two columns of 0.0 or 1.0. A lesion with neither is a nevus."""
    melanoma, keratosis = (
        image_tables.read_column(path, name, ids) for name in ("melanoma", "seborrheic_keratosis")
    )
    names = {("1", "0"): "melanoma", ("0", "1"): "seborrheic keratosis", ("0", "0"): "nevus"}
    return {id: names.get((melanoma[id][:1], keratosis[id][:1]), "") for id in melanoma}


def _read_ph2(path: Path, ids: Collection[str]) -> dict[str, str]:
    """Uses the clinical diagnosis, since few cases have a histological one."""
    codes = image_tables.read_column(path, "Clinical Diagnosis", ids)
    return {id: PH2_CODES.get(code, code) for id, code in codes.items()}


def _read_ham10000(path: Path, ids: Collection[str]) -> dict[str, str]:
    codes = image_tables.read_column(path, "dx", ids)
    return {id: HAM10000_CODES.get(code, code) for id, code in codes.items()}


def _read_one_hot(path: Path, ids: Collection[str]) -> dict[str, str]:
    """Reads a column of 0.0 or 1.0 for each HAM10000 code. Another table of the same name gives nothing."""
    columns = image_tables.read_columns(
        path,
        is_header=lambda row: all(
            image_tables.find_columns(row, patterns)
            for patterns in (image_tables.IMAGE_HEADINGS, ["mel"], ["nv"])
        ),
    )
    if not columns:
        return {}
    classes = image_tables.find_columns(columns, list(HAM10000_CODES))
    diagnoses = {}
    for id, rows in image_tables.find_rows(ids, image_tables.select_image_column(columns, ids)).items():
        codes = {heading.lower() for heading, cells in classes for row in rows if cells[row].startswith("1")}
        diagnoses[id] = HAM10000_CODES.get(min(codes), "") if len(codes) == 1 else ""
    return diagnoses


class DiagnosisTables(NamedTuple):
    file_names: tuple[str, ...]
    read: Callable[[Path, Collection[str]], dict[str, str]]
    year: int | None = None  # The year of the ISIC challenge that hosts the files.


DIAGNOSIS_TABLES = {
    "isic2017": DiagnosisTables(
        tuple(f"ISIC-2017_{split}_Part3_GroundTruth.csv" for split in ("Training", "Validation", "Test_v2")),
        _read_isic2017,
        2017,
    ),
    "isic2016": DiagnosisTables(
        tuple(f"ISBI2016_ISIC_Part3_{split}_GroundTruth.csv" for split in ("Training", "Test")),
        _read_isic2016,
        2016,
    ),
    "ph2": DiagnosisTables(("PH2_dataset.txt",), _read_ph2),
    "ham10000": DiagnosisTables(HAM10000_TABLE_NAMES, _read_ham10000),
    "one_hot": DiagnosisTables((KAGGLE_TABLE_NAME, "ISIC2018_Task3_Training_GroundTruth.csv"), _read_one_hot),
}


def find_diagnoses(ids: Collection[str], directories: Sequence[Path]) -> dict[str, str]:
    """Looks up images in the published tables, which are recognized by file name.

    Args:
        ids: The ids of the images.
        directories: Each is searched with its subdirectories and its parent, where PH2's table is.

    Returns:
        The diagnosis of each id that any table lists.

    Example:
        >>> find_diagnoses(["IMD003", "unlisted"], [Path("PH2Dataset")])
        {'IMD003': 'common nevus'}
    """
    ids, results = set(ids), []
    for tables in DIAGNOSIS_TABLES.values():
        result: dict[str, str] = {}
        for name in tables.file_names:
            if path := _locate_table(name, directories):
                result |= tables.read(path, ids)
        results.append(result)
    # The years have images in common but different classes, so the table that lists the most takes precedence.
    diagnoses: dict[str, str] = {}
    for result in sorted(results, key=len, reverse=True):
        diagnoses = result | diagnoses
    return diagnoses


def download_diagnoses(name: str, directories: Sequence[Path], *, output_directory: Path) -> None:
    """Downloads the tables of an ISIC challenge that `directories` lack. Does nothing for other datasets.

    Args:
        name: The dataset's builder name, such as "isic2017".
        directories: As in `find_diagnoses`.
        output_directory: The directory to download to.
    """
    import requests  # Slow to import, and prediction does not need it.

    from tfds_isic import downloads

    tables = DIAGNOSIS_TABLES.get(name)
    if not tables or not tables.year:
        return
    missing = [file_name for file_name in tables.file_names if not _locate_table(file_name, directories)]
    urls = [f"{downloads.BASE_URL}/{tables.year}/{file_name}" for file_name in missing]
    for file_name, url in zip(missing, urls, strict=True):
        log.info("Downloading %s to %s", file_name, output_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
        try:
            response = requests.get(url, timeout=downloads.TIMEOUT_SECONDS)
            response.raise_for_status()
            with tempfile.TemporaryDirectory() as directory:  # A proxy may answer with an HTML page.
                Path(directory, file_name).write_bytes(response.content)
                tables.read(Path(directory, file_name), ())
        except requests.RequestException, DataError:
            raise DataError(
                f"The diagnoses could not be downloaded. Download these files to {output_directory} or next to "
                f"the images:{format_bullet_list(urls)}"
            ) from None
        write_atomic(output_directory / file_name, response.content)


def _locate_table(file_name: str, directories: Sequence[Path]) -> Path | None:
    for directory in directories:
        nested = sorted(directory.glob(f"*/{file_name}"))
        for path in (directory / file_name, *nested, directory.parent / file_name):
            if path.is_file():
                return path
    return None
