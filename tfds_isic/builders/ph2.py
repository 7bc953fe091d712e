"""PH2, which its authors distribute only to registered users."""

import re
from pathlib import Path
from typing import ClassVar

import tensorflow_datasets as tfds

from lesion_io import file_listing
from lesion_io.errors import DataError
from tfds_isic.builders.base import LesionBuilder
from tfds_isic.manifest import Manifest
from tfds_isic.splitting import split_by_hash

REGISTRATION_URL = "https://www.fc.up.pt/addi/ph2%20database.html"
CASES_DIRECTORY_NAME = "PH2 Dataset images"


class Ph2(LesionBuilder):
    """PH2's 200 cases, in a split that depends only on their ids."""

    TITLE = "PH2"
    HOMEPAGE = REGISTRATION_URL
    CITATION = "Mendonça et al., EMBC 2013. For research and education; not to be redistributed."
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name="fixed", description="140 / 20 / 40 by id hash.")]
    OFFICIAL_COUNTS: ClassVar = {"fixed": {"train": 140, "val": 20, "test": 40}}

    @property
    def title(self) -> str:
        # Splits are assigned by hash rank, so a missing case moves others across the split boundaries.
        return self.TITLE if self.is_complete() else f"{self.TITLE} (incomplete, so not in the fixed split)"

    def list_pairs(self, source: Path) -> Manifest:
        # Some distributions have a JPEG next to the original BMP.
        files = file_listing.list_directory_images(_find_cases_directory(source), suffixes=[".bmp"])
        images = [file for file in files if re.fullmatch(r"IMD\d+", file.path.stem)]
        masks = [file for file in files if re.fullmatch(r"IMD\d+_lesion", file.path.stem)]
        manifest = Manifest(generated_splits=("val", "test"))
        groups = [[pair] for pair in manifest.pair_files(images, masks)]
        manifest.splits = split_by_hash(groups, held_out=manifest.generated_splits)
        return manifest

    def resolve_source(self, manual_dir: Path) -> Path:
        return _find_cases_directory(manual_dir)


def _find_cases_directory(source: Path) -> Path:
    for directory in (source / "PH2Dataset" / CASES_DIRECTORY_NAME, source / CASES_DIRECTORY_NAME, source):
        if any(directory.glob("IMD*/")):
            return directory
    raise DataError(
        f"PH2 is not in {source}, and cannot be downloaded automatically. Register at {REGISTRATION_URL} and "
        "extract PH2Dataset.rar there, or set data.source to the extracted PH2Dataset directory."
    )
