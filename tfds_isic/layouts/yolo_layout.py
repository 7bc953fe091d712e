"""Finds YOLO label files and their class names, and converts the labels to masks."""

import dataclasses
from pathlib import Path

import yaml

from lesion_io import file_listing
from lesion_io.annotations import documents
from lesion_io.annotations.yolo import YoloReader
from lesion_io.errors import DataError, get_suffix, wrap_read_errors
from lesion_io.file_listing import SourceFile
from tfds_isic.layouts import directories
from tfds_isic.layouts.directories import FilesBySplit, SplitFiles
from tfds_isic.manifest import get_mask_id, select_preferred_formats
from tfds_isic.prepared_datasets import Reading

LABEL_SUFFIX = ".txt"
CLASS_LIST_NAMES = ("classes.txt", "obj.names", "labels/classes.txt")
# Label Studio exports this file, and an empty label file for each task that is not finished.
LABEL_STUDIO_FILE_NAME = "notes.json"


def list_yolo_files(source: Path, notes: list[str]) -> FilesBySplit:
    """Returns the images and label files of each split, or nothing if `source` is not in a YOLO layout."""
    try:
        files = directories.list_files_by_layout(source, notes, annotation_suffix=LABEL_SUFFIX)
    except DataError:
        return {}
    if None not in files:
        return files
    split_by_name = directories.read_split_lists(sorted(source.glob("*.txt")))
    split_by_id = {file_listing.get_stem(Path(name)): split for name, split in split_by_name.items()}
    return directories.assign_splits(files[None], split_by_id, notes)


def has_yolo_labels(files_by_split: FilesBySplit) -> bool:
    return any(_is_label_file(mask) for files in files_by_split.values() for mask in files.masks)


def convert_labels(
    source: Path, files_by_split: FilesBySplit, reading: Reading, notes: list[str]
) -> FilesBySplit:
    """Replaces each label file with one that reads as its mask, and applies `reading.unannotated`."""
    label_files = [mask for files in files_by_split.values() for mask in files.masks if _is_label_file(mask)]
    reader = YoloReader(label_files, class_names=_read_class_names(source), lesion_value=reading.lesion_value)
    is_label_studio = (source / LABEL_STUDIO_FILE_NAME).is_file()
    converted, unannotated_paths = {}, []
    for split, files in files_by_split.items():
        images = dict(select_preferred_formats([(image.id, image) for image in files.images]))
        masks = [mask for mask in files.masks if not (is_label_studio and _is_blank(mask))]
        mask_ids = {get_mask_id(mask, images) for mask in masks}
        unannotated = [image for id, image in images.items() if id not in mask_ids]
        unannotated_paths += [image.path for image in unannotated]
        if reading.unannotated == "empty":
            masks += map(_create_empty_label_file, unannotated)
            mask_ids |= images.keys()
        for index, mask in enumerate(masks):
            if _is_label_file(mask) and (image := images.get(get_mask_id(mask, images))):
                masks[index] = reader.to_mask_file(mask, image)
        converted[split] = SplitFiles([image for image in files.images if image.id in mask_ids], masks)
    if unannotated_paths:
        notes.append(directories.describe_unannotated(unannotated_paths, reading))
    return converted


def _is_label_file(file: SourceFile) -> bool:
    return get_suffix(file.path) == LABEL_SUFFIX


def _is_blank(file: SourceFile) -> bool:
    with wrap_read_errors(file.path):
        return not file.read().strip()


def _create_empty_label_file(image: SourceFile) -> SourceFile:
    path = image.path.with_name(image.id + LABEL_SUFFIX)
    return dataclasses.replace(image, path=path, stat_signature="", read=bytes, explicit_id=image.id)


def _read_class_names(source: Path) -> dict[int, str]:
    """Returns the name of each class index, from a dataset YAML file or else a class list."""
    for path in sorted(source.glob("[!.]*.y*ml")):
        with wrap_read_errors(path), documents.wrap_parse_errors("a YOLO dataset file"):
            try:
                config = yaml.safe_load(path.read_bytes())
            except yaml.YAMLError:
                raise DataError("it is not valid YAML; export it again") from None
            if not isinstance(config, dict) or "names" not in config:
                continue
            if "kpt_shape" in config:
                raise DataError("it describes YOLO pose labels; export them in the YOLO segmentation format")
            names = config["names"]
            items = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(index): str(name) for index, name in items}
    for path in filter(Path.is_file, map(source.joinpath, CLASS_LIST_NAMES)):
        with wrap_read_errors(path):
            return dict(enumerate(map(str.strip, path.read_text(encoding="utf-8-sig").strip().splitlines())))
    return {}
