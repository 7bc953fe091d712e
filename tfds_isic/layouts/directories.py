"""Finds the images and masks of each split from the directory names that annotation tools use."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath

from lesion_io import file_listing
from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.file_listing import SourceFile
from tfds_isic.manifest import MASK_SUFFIX_PATTERN, get_mask_id
from tfds_isic.prepared_datasets import Reading

SPLIT_BY_DIRECTORY_NAME = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# In lower case, and in order of preference.
IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "img_dir")
MASK_DIRECTORY_NAMES = (
    "masks",
    "labels",
    "segmentationclass",
    "segmentationclasspng",
    "ann_dir",
    "annotations",
)
# The image directory, the mask directory, their split, and the patterns to remove from image and mask ids.
SPLIT_DIRECTORY_PAIRS = [
    ("imagestr", "labelstr", "train", r"_0000$", ""),
    ("imagests", "labelsts", "test", r"_0000$", ""),
    *((f"{name}x", f"{name}y", split, "^X_", "^Y_") for name, split in SPLIT_BY_DIRECTORY_NAME.items()),
]
DEFAULT_LAYOUT = "images/ and masks/, either directly or under train/, val/ and test/"
LAYOUT_HINT = (
    "Exports of CVAT, Roboflow, labelme, nnU-Net and mmsegmentation, Pascal VOC, COCO and YOLO work too. For "
    "any other layout, give patterns: --config.data.images='scans/{id}.jpg' "
    "--config.data.masks='labels/{id}.png'."
)
LISTED_SUFFIXES = file_listing.IMAGE_SUFFIXES + file_listing.UNSUPPORTED_SUFFIXES


@dataclasses.dataclass
class SplitFiles:
    """The files of one split, before pairing."""

    images: list[SourceFile] = dataclasses.field(default_factory=list)
    masks: list[SourceFile] = dataclasses.field(default_factory=list)


FilesBySplit = dict[str | None, SplitFiles]  # A source with no predefined splits has the single key None.


def list_files_by_layout(source: Path, notes: list[str], *, annotation_suffix: str = ".json") -> FilesBySplit:
    """Returns the files of a `source` in a known layout, or raises a DataError that describes the layouts.

    Args:
        source: The directory to list.
        notes: Receives warnings about skipped files.
        annotation_suffix: A file with this suffix and an image's id counts as that image's mask.
    """
    subdirectories = file_listing.list_subdirectories(source)
    if not subdirectories.keys() & IMAGE_DIRECTORY_NAMES:
        if files := _list_split_directory_pairs(subdirectories, notes):
            return files
        if split_directories := {
            name: directory
            for name, directory in subdirectories.items()
            if name in SPLIT_BY_DIRECTORY_NAME or _has_images_and_masks(directory)
        }:
            return {
                split: _list_split_files(*_find_image_and_mask_directories(directory), annotation_suffix)
                for split, directory in _index_by_split(split_directories).items()
            }
    elif subdirectories.keys() & SPLIT_BY_DIRECTORY_NAME:
        raise DataError(f"{source} has both images/ and split directories. It must contain {DEFAULT_LAYOUT}.")

    image_directory, mask_directory = _find_image_and_mask_directories(source)
    if file_listing.list_subdirectories(image_directory).keys() & SPLIT_BY_DIRECTORY_NAME:
        return _list_nested_splits(image_directory, mask_directory, annotation_suffix)
    all_files = _list_split_files(image_directory, mask_directory, annotation_suffix)
    voc_lists = sorted(source.glob("ImageSets/Segmentation/*.txt"))
    return assign_splits(all_files, read_split_lists(voc_lists), notes)


def infer_split(path: PurePath) -> str | None:
    """Returns the last split name in `path`, such as val for instances_val2017.json."""
    words = reversed(re.findall("[a-z]+", str(path).lower()))
    return next((SPLIT_BY_DIRECTORY_NAME[word] for word in words if word in SPLIT_BY_DIRECTORY_NAME), None)


def read_split_lists(paths: Iterable[Path]) -> dict[str, str]:
    """Returns the split of each name in text files such as train.txt or autosplit_val.txt."""
    split_by_name: dict[str, str] = {}
    for path in paths:
        if split := SPLIT_BY_DIRECTORY_NAME.get(path.stem.lower().removeprefix("autosplit_")):
            with wrap_read_errors(path):
                for line in filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines()):
                    if split_by_name.setdefault(PurePath(line.strip()).name, split) != split:
                        raise DataError(f"it lists {line}, as another split does; keep it in one")
    return split_by_name


def assign_splits(all_files: SplitFiles, split_by_id: Mapping[str, str], notes: list[str]) -> FilesBySplit:
    """Divides `all_files` by `split_by_id`, unless that is empty. Skipped images are added to `notes`."""
    if not split_by_id:
        return {None: all_files}
    files: FilesBySplit = collections.defaultdict(SplitFiles)
    for image in all_files.images:
        files[split_by_id.get(image.id)].images.append(image)
    for mask in all_files.masks:
        files[split_by_id.get(get_mask_id(mask, split_by_id))].masks.append(mask)
    if unlisted := files.pop(None, SplitFiles()).images:
        notes.append(f"Skipping {len(unlisted)} images that no split lists, such as {unlisted[0].path}.")
    return dict(files)


def describe_unannotated(paths: Sequence[PurePath], reading: Reading) -> str:
    """Returns the warning about images with no annotation, which may be lesion-free or just not labeled yet."""
    subject = f"{len(paths)} images with no annotation, such as {paths[0].as_posix()}"
    if reading.unannotated == "empty":
        return f"Using empty masks for {subject}."
    return f"Skipping {subject}. If they are lesion-free, set --config.data.unannotated=empty."


def list_images(directory: Path) -> list[SourceFile]:
    """Includes files in unsupported formats, so that an error message can name the format."""
    return file_listing.list_directory_images(directory, suffixes=LISTED_SUFFIXES)


def _list_split_directory_pairs(subdirectories: dict[str, Path], notes: list[str]) -> FilesBySplit:
    files: FilesBySplit = collections.defaultdict(SplitFiles)
    for images, masks, split, image_affix, mask_affix in SPLIT_DIRECTORY_PAIRS:
        if images in subdirectories and masks in subdirectories:
            files[split].images += _strip_id_affix(list_images(subdirectories[images]), image_affix)
            files[split].masks += _strip_id_affix(list_images(subdirectories[masks]), mask_affix)
        elif images in subdirectories:
            notes.append(f"Skipping {subdirectories[images]}, which has no mask directory.")
    return dict(files)


def _strip_id_affix(files: Iterable[SourceFile], pattern: str) -> list[SourceFile]:
    return [dataclasses.replace(file, explicit_id=re.sub(pattern, "", file.id)) for file in files]


def _list_nested_splits(image_directory: Path, mask_directory: Path, annotation_suffix: str) -> FilesBySplit:
    """Lists a layout such as images/train. Generating new splits would put test images into training."""
    parents = image_directory, mask_directory
    images, masks = (_index_by_split(file_listing.list_subdirectories(parent)) for parent in parents)
    has_unassigned_files = any(
        file.path.parent == parent for parent in parents for file in file_listing.list_directory_images(parent)
    )
    if has_unassigned_files or images.keys() != masks.keys():
        raise DataError(
            f"{image_directory} and {mask_directory} must have the same split directories, and no images "
            "outside them."
        )
    return {split: _list_split_files(images[split], masks[split], annotation_suffix) for split in images}


def _has_images_and_masks(directory: Path) -> bool:
    """Detects a split with a nonstandard name, which must not be dropped or mixed with the others."""
    names = file_listing.list_subdirectories(directory).keys()
    return bool(names & IMAGE_DIRECTORY_NAMES and names & MASK_DIRECTORY_NAMES)


def _index_by_split(directories: dict[str, Path]) -> dict[str, Path]:
    by_split: dict[str, Path] = {}
    for name, directory in directories.items():
        if name not in SPLIT_BY_DIRECTORY_NAME:
            raise DataError(
                f"{directory} is not named after a split. Rename it train, val or test, or move it out."
            )
        split = SPLIT_BY_DIRECTORY_NAME[name]
        if by_split.setdefault(split, directory) != directory:
            raise DataError(f"{by_split[split]} and {directory} are both the {split} split. Keep one.")
    return by_split


def _find_image_and_mask_directories(parent: Path) -> tuple[Path, Path]:
    """Returns the same directory twice if the masks have no directory of their own."""
    children = file_listing.list_subdirectories(parent)
    images = next((children[name] for name in IMAGE_DIRECTORY_NAMES if name in children), parent)
    candidates = [children[name] for name in MASK_DIRECTORY_NAMES if name in children and images != parent]
    # Some tools write the same masks as arrays in one directory and as images in another.
    with_images = filter(file_listing.list_directory_images, candidates)
    return images, next(with_images, candidates[0] if candidates else images)


def _list_split_files(image_directory: Path, mask_directory: Path, annotation_suffix: str) -> SplitFiles:
    images = list_images(image_directory)
    ids = {image.id for image in images}
    # Other files have this suffix too, so only those with an image's id count.
    candidates = file_listing.list_directory_images(mask_directory, suffixes=[annotation_suffix])
    annotations = [file for file in candidates if get_mask_id(file, ids) in ids]
    if mask_directory != image_directory:
        masks = list_images(mask_directory) + annotations
        if images and not masks:
            raise DataError(f"{mask_directory} has no masks{_describe_suffixes(mask_directory)}. {LAYOUT_HINT}")
        return SplitFiles(images, masks)
    masks = [
        file
        for file in images
        if MASK_SUFFIX_PATTERN.search(file.id) and MASK_SUFFIX_PATTERN.sub("", file.id) in ids
    ]
    has_nested_splits = any(
        infer_split(PurePath(name)) for name in file_listing.list_subdirectories(image_directory)
    )
    if has_nested_splits or not (masks or annotations):
        if image_directory.name.lower() in IMAGE_DIRECTORY_NAMES:
            cause = f"{image_directory.parent} has no masks/ directory"
        else:
            cause = f"{image_directory} has no images/ directory"
        raise DataError(f"{cause}. The source must contain {DEFAULT_LAYOUT}. {LAYOUT_HINT}")
    mask_set = set(masks)
    return SplitFiles([image for image in images if image not in mask_set], masks or annotations)


def _describe_suffixes(directory: Path) -> str:
    suffixes = sorted({path.suffix for path in directory.rglob("[!.]*.*")})
    return (
        f", only {' and '.join(suffixes)} files in an unsupported format or of other images" if suffixes else ""
    )
