"""The builder for the user's own images and masks."""

import dataclasses
import re
from pathlib import Path
from typing import ClassVar

import tensorflow_datasets as tfds

from lesion_io import file_listing
from lesion_io.annotations.labelme import LabelmeReader
from lesion_io.errors import DataError, get_suffix
from tfds_isic.builders.base import LesionBuilder
from tfds_isic.layouts import directories, patterns, unsupported_formats, yolo_layout
from tfds_isic.layouts.coco_layout import list_coco_files
from tfds_isic.layouts.directories import FilesBySplit, SplitFiles
from tfds_isic.manifest import Manifest
from tfds_isic.metadata.diagnoses import KAGGLE_TABLE_NAME
from tfds_isic.splitting import PROTOCOL_7_3_LABEL, apply_7_3_protocol, split_by_hash

# The prefixes of the directories and archives of each published dataset.
OFFICIAL_PREFIXES = {
    "isic2016": r"ISBI2016_ISIC_Part1_",
    "isic2017": r"ISIC-2017_.*_(Data|GroundTruth)",
    "isic2018": r"ISIC2018_Task1",
    "ph2": r"PH2Dataset|PH2 Dataset images|IMD\d+$",
    "ham10000": r"HAM10000_(images|segmentations)",
    "pad_ufes": r"imgs_part_\d",
}
PREDICTION_STORE_DIRECTORY = ".mcan"
KAGGLE_HAM10000_NOTE = (
    "If this is Kaggle's copy of HAM10000, images of one lesion may be in different splits, which biases the "
    "scores upward. Add HAM10000_metadata to the source and use --config=mcan:ham10000 to keep them together."
)


class LesionFolder(LesionBuilder):
    """A directory of images with masks or annotations, with or without predefined splits."""

    TITLE = "your dataset"
    ACCEPTS_ANY_FORMAT = True
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name="folder", description=directories.DEFAULT_LAYOUT),
        tfds.core.BuilderConfig(name="paper", description="The train and val images, split again 7:3."),
    ]

    @property
    def title(self) -> str:
        name = Path(self.prepared.source).name if self.prepared else self.TITLE
        return f"{name} ({PROTOCOL_7_3_LABEL})" if self.variant == "paper" else name

    def list_pairs(self, source: Path) -> Manifest:
        manifest = Manifest()
        with unsupported_formats.report_archives(source):
            files_by_split = self._list_files(source, manifest)
        manifest.notes += unsupported_formats.describe_archives(source)
        if yolo_layout.has_yolo_labels(files_by_split):
            files_by_split = yolo_layout.convert_labels(source, files_by_split, self.reading, manifest.notes)
            manifest.has_annotations = True
        for split, files in files_by_split.items():
            manifest.splits[split or "train"] = manifest.pair_files(files.images, files.masks)
            manifest.generated_splits = () if split else ("val", "test")
        self._convert_labelme_files(manifest)
        if self.variant == "paper":
            apply_7_3_protocol(manifest)
            return manifest

        if not manifest.generated_splits and manifest.splits.get("train") and not manifest.splits.get("val"):
            manifest.generated_splits = ("val",)  # The test split must not select the checkpoint.
            manifest.notes.append("There is no val split, so a tenth of train is held out as one.")
        if manifest.generated_splits:
            if (source / KAGGLE_TABLE_NAME).is_file() and not self.splitting.groups:
                manifest.notes.append(KAGGLE_HAM10000_NOTE)
            groups = [[pair] for pair in manifest.splits["train"]]
            manifest.splits |= split_by_hash(groups, held_out=manifest.generated_splits)
        return manifest

    def _list_files(self, source: Path, manifest: Manifest) -> FilesBySplit:
        images, masks = self.reading.images, self.reading.masks
        if masks and "{id}" not in masks:
            unsupported_formats.check_annotation_format(source / masks)
        if masks.endswith(".json") and "{id}" not in masks:
            documents = patterns.find_files(source, masks)
            image_files = patterns.find_files(source, images) if images else None
            if files := list_coco_files(source, documents, image_files, self.reading, manifest):
                return files
            raise DataError(f"{masks} is not COCO JSON. For labelme files, put {{id}} in data.masks.")
        if images or masks:
            return patterns.list_files_by_patterns(source, self.reading, manifest.notes)
        if (source / PREDICTION_STORE_DIRECTORY).is_dir():
            return self._list_reviewed_files(source, manifest.notes)
        _reject_official_dataset(source)
        try:
            return directories.list_files_by_layout(source, manifest.notes)
        except DataError:
            documents = file_listing.list_directory_images(source, suffixes=[".json"])
            if files := list_coco_files(source, documents, None, self.reading, manifest):
                return files
            if files := yolo_layout.list_yolo_files(source, manifest.notes):
                return files
            unsupported_formats.check_annotation_format(source)
            raise

    def _list_reviewed_files(self, source: Path, notes: list[str]) -> FilesBySplit:
        if not self._list_reviewed_pairs:
            raise DataError(
                f"{source} is a prediction directory, which only mcan_jax can read. Run mcan --mode=prepare "
                f"--config=mcan:folder --config.data.source={source}, then load lesion_folder with no source."
            )
        pairs = self._list_reviewed_pairs(source, notes)
        return {None: SplitFiles([image for image, _ in pairs], [mask for _, mask in pairs])}

    def _convert_labelme_files(self, manifest: Manifest) -> None:
        """Replaces each mask that is a labelme file with a file that reads as the rasterized mask."""
        documents = [pair.mask for pair in manifest.pairs if get_suffix(pair.mask.path) == ".json"]
        if not documents:
            return
        unsupported_formats.check_annotation_format(Path(documents[0].path))
        reader = LabelmeReader(documents, lesion_value=self.reading.lesion_value)
        masks = {document: reader.to_mask_file(document) for document in documents}
        for pairs in manifest.splits.values():
            pairs[:] = [dataclasses.replace(pair, mask=masks.get(pair.mask, pair.mask)) for pair in pairs]
        manifest.has_annotations = True


def _reject_official_dataset(source: Path) -> None:
    """Refers to a published dataset's own builder, unless the user has sorted its files into a known layout."""
    known_names = {*directories.IMAGE_DIRECTORY_NAMES, *directories.SPLIT_BY_DIRECTORY_NAME}
    if file_listing.list_subdirectories(source).keys() & known_names:
        return
    for name, prefix in OFFICIAL_PREFIXES.items():
        is_parent = any(re.match(prefix, path.name, re.IGNORECASE) for path in source.iterdir())
        if is_parent or re.match(prefix, source.name, re.IGNORECASE):
            raise DataError(
                f"{source} contains a published dataset, which has its own builder. Use --config=mcan:{name} "
                f"--config.data.source={source if is_parent else source.parent}."
            )
