"""HAM10000 with Tschandl's lesion masks, which users download themselves under its license."""

import collections
from pathlib import Path
from typing import ClassVar

import tensorflow_datasets as tfds

from lesion_io import file_listing, tables
from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile
from tfds_isic.builders.base import LesionBuilder
from tfds_isic.layouts.unsupported_formats import report_archives
from tfds_isic.manifest import Manifest
from tfds_isic.metadata.diagnoses import HAM10000_TABLE_NAMES, KAGGLE_TABLE_NAME
from tfds_isic.splitting import split_by_hash

DATAVERSE_URL = "https://doi.org/10.7910/DVN/DBW86T"
LICENSE = "HAM10000 (Tschandl et al., Scientific Data 2018) is under CC BY-NC 4.0: for non-commercial use only."


class Ham10000(LesionBuilder):
    """HAM10000's 10,015 images, in a fixed split that keeps the images of each lesion together."""

    TITLE = "HAM10000"
    HOMEPAGE = DATAVERSE_URL
    CITATION = LICENSE
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name="fixed", description="70 / 10 / 20 % by lesion.")]
    OFFICIAL_COUNTS: ClassVar = {"fixed": {"train": 7010, "val": 1002, "test": 2003}}

    @property
    def title(self) -> str:
        return self.TITLE if self.is_complete() else f"{self.TITLE} (incomplete, so not in the fixed split)"

    def list_pairs(self, source: Path) -> Manifest:
        with report_archives(source):
            lesion_ids = _read_lesion_ids(_find_metadata_table(source))
        manifest = Manifest(generated_splits=("val", "test"), notes=[LICENSE], groups=lesion_ids)
        files = _index_files_by_name(source)
        images = [files[name] for id in lesion_ids if (name := f"{id}.jpg") in files]
        masks = [files[name] for id in lesion_ids if (name := f"{id}_segmentation.png") in files]
        if not masks:
            raise DataError(
                f"{source} lacks HAM10000_segmentations_lesion_tschandl.zip. Download it from {DATAVERSE_URL}."
            )
        by_lesion = collections.defaultdict(list)
        for pair in manifest.pair_files(images, masks):
            by_lesion[lesion_ids[pair.id]].append(pair)
        manifest.splits = split_by_hash(list(by_lesion.values()), held_out=manifest.generated_splits)
        return manifest

    def resolve_source(self, manual_dir: Path) -> Path:
        return _find_metadata_table(manual_dir).parent


def _find_metadata_table(source: Path) -> Path:
    for name in HAM10000_TABLE_NAMES:
        if (source / name).is_file():
            return source / name
    if (source / KAGGLE_TABLE_NAME).is_file():
        raise DataError(
            f"{source} is Kaggle's copy of HAM10000, whose {KAGGLE_TABLE_NAME} has no lesion_id to split by. "
            f"Add HAM10000_metadata from {DATAVERSE_URL}. Or use --config=mcan:folder, which may put images of "
            f"one lesion in different splits. {LICENSE}"
        )
    raise DataError(
        f"HAM10000_metadata is not in {source}. From {DATAVERSE_URL}, download it, HAM10000_images_part_1.zip, "
        "HAM10000_images_part_2.zip and HAM10000_segmentations_lesion_tschandl.zip. Put them there, zipped or "
        f"extracted, or set data.source to their directory. {LICENSE}"
    )


def _read_lesion_ids(path: Path) -> dict[str, str]:
    """Returns the lesion_id of each image_id."""
    table = tables.read_table(path, is_header=lambda headings: {"image_id", "lesion_id"} <= set(headings))
    rows = [dict(zip(table.headings, row, strict=True)) for row in table.rows]
    lesion_ids = {row["image_id"]: row["lesion_id"] for row in rows}
    if not lesion_ids or not all([*lesion_ids, *lesion_ids.values()]):
        raise DataError(f"{path} needs an image_id and a lesion_id in every row. Download it again.")
    return lesion_ids


def _index_files_by_name(source: Path) -> dict[str, SourceFile]:
    """Ignores directories, since the image zips have none, and a Kaggle copy has each image twice."""
    zipped = [
        file for path in sorted(source.glob("HAM10000_*.zip")) for file in file_listing.list_zip_images(path)
    ]
    return {file.path.name: file for file in zipped + file_listing.list_directory_images(source)}
