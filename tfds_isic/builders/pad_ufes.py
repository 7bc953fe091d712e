"""PAD-UFES-20: the user's copy of its smartphone images, paired with this package's model-labelled polygons.

The images are by Pacheco et al. (Data in Brief, 2020), under CC BY 4.0. A vision-language model drew the
polygons in pad_ufes_polygons.csv from the images alone. They cover no held-out test or validation patient.
"""

import collections
import functools
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import ClassVar

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from lesion_io import file_listing
from lesion_io.annotations import documents
from lesion_io.annotations.rasterization import AnnotatedRegion, rasterize_regions
from lesion_io.errors import DataError
from lesion_io.file_listing import SourceFile
from lesion_io.tables import read_csv
from tfds_isic.builders.base import LesionBuilder
from tfds_isic.layouts.directories import MASK_DIRECTORY_NAMES, SPLIT_BY_DIRECTORY_NAME
from tfds_isic.layouts.unsupported_formats import report_archives
from tfds_isic.manifest import ImageMaskPair, Manifest, PairsBySplit
from tfds_isic.splitting import split_by_hash

HOMEPAGE = "https://data.mendeley.com/datasets/zr7vgbcyr2/1"
CREDIT = (
    "The PAD-UFES-20 images (Pacheco et al., Data in Brief 2020) are under CC BY 4.0. "
    "Their training masks are model-labelled."
)
POLYGONS_PATH = Path(__file__).with_name("pad_ufes_polygons.csv")
PATIENT_PATTERN = re.compile(r"PAT_\d+(?=_)")  # An image id is PAT_<patient>_<lesion>_<image>.
SAMPLES_PER_VERTEX = 16


class PadUfes(LesionBuilder):
    """PAD-UFES-20 with model-labelled masks, split by patient.

    The source's own `val/{images,masks}` and `test/{images,masks}` become those splits, and their patients are
    never trained on. Without `val/`, a tenth of the model-labelled images is held out.
    """

    TITLE = "PAD-UFES-20 (model-labelled masks)"
    HOMEPAGE = HOMEPAGE
    CITATION = CREDIT
    HAS_MODEL_LABELED_TRAIN_MASKS = True
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name="fixed", description="Split by patient.")]

    @property
    def title(self) -> str:
        has_user_val = self._manifest and not self._manifest.generated_splits
        return "PAD-UFES-20 (model-labelled train masks)" if has_user_val else self.TITLE

    def list_pairs(self, source: Path) -> Manifest:
        manifest = Manifest(notes=[CREDIT], has_annotations=True)
        held_out = _list_user_splits(source, manifest)
        held_out_patients = {_get_patient(pair.id) for pairs in held_out.values() for pair in pairs}
        polygons, images = load_polygons(), _find_images(source)
        by_patient = collections.defaultdict(list)
        for id in sorted(polygons.keys() & images.keys()):
            if _get_patient(id) not in held_out_patients:
                by_patient[_get_patient(id)].append(_make_pair(images[id], polygons[id]))
        if not by_patient and not held_out:
            with report_archives(source):
                raise DataError(
                    f"{source} has none of the {len(polygons)} model-labelled images of PAD-UFES-20, such as "
                    f"{min(polygons)}.png. Download them from {HOMEPAGE}, and set data.source to the directory "
                    "that contains imgs_part_1 to imgs_part_3."
                )
        if (count := sum(map(len, by_patient.values()))) < len(polygons):
            manifest.notes.append(
                f"Using {count} of the {len(polygons)} model-labelled images. The others are not in {source}, "
                "or belong to patients of its val or test directory."
            )
        if self.splitting.folds:  # Cross-validation pools train and val, which would train on the user's masks.
            held_out.pop("val", None)
        manifest.generated_splits = () if "val" in held_out else ("val",)
        manifest.splits = (
            split_by_hash(list(by_patient.values()), held_out=manifest.generated_splits) | held_out
        )
        manifest.groups = {pair.id: _get_patient(pair.id) for pair in manifest.pairs}
        return manifest

    def resolve_source(self, manual_dir: Path) -> Path:
        if not any(manual_dir.glob("**/imgs_part_*")):
            raise DataError(
                f"PAD-UFES-20 is not in {manual_dir}. Download it from {HOMEPAGE}, and set data.source to the "
                "directory that contains imgs_part_1 to imgs_part_3, zipped or extracted."
            )
        return manual_dir


def load_polygons() -> dict[str, list[str]]:
    """Returns each image id's model-labelled polygons, as "x y x y ..." in percent of the width and height."""
    polygons = collections.defaultdict(list)
    for row in read_csv(POLYGONS_PATH):
        polygons[row["image_id"]].append(row["xy_percent"])
    return dict(polygons)


def _get_patient(id: str) -> str:
    return match[0] if (match := PATIENT_PATTERN.search(id)) else ""


def _list_user_splits(source: Path, manifest: Manifest) -> PairsBySplit:
    """Returns the pairs in the source's val and test directories, which have the user's own masks."""
    splits: PairsBySplit = {}
    for name, directory in file_listing.list_subdirectories(source).items():
        split, children = SPLIT_BY_DIRECTORY_NAME.get(name), file_listing.list_subdirectories(directory)
        if split in ("val", "test") and {"images", "masks"} <= children.keys():
            images, masks = (file_listing.list_directory_images(children[key]) for key in ("images", "masks"))
            if pairs := manifest.pair_files(images, masks):
                splits.setdefault(split, []).extend(pairs)
    return splits


def _find_images(source: Path) -> dict[str, SourceFile]:
    """Returns the images by id. An extracted file takes precedence over a zip member."""
    files = [
        file for path in sorted(source.rglob("imgs_part_*.zip")) for file in file_listing.list_zip_images(path)
    ]
    for file in file_listing.list_directory_images(source):
        directory_names = map(str.lower, file.path.relative_to(source).parent.parts)
        if set(directory_names).isdisjoint(MASK_DIRECTORY_NAMES):  # A mask may have its image's name.
            files.append(file)
    return {file.id: file for file in files}


def _make_pair(image: SourceFile, polygons: Sequence[str]) -> ImageMaskPair:
    read = functools.partial(_render_mask, image, polygons)
    return ImageMaskPair(
        image.id, image, SourceFile(PurePath(POLYGONS_PATH, image.id), ",".join(polygons), read)
    )


def _render_mask(image: SourceFile, polygons: Sequence[str]) -> bytes:
    height, width = documents.read_image_shape(image)
    contours = [_interpolate_contour(polygon) / 100 * (width, height) for polygon in polygons]
    return documents.encode_mask(
        Image.fromarray(rasterize_regions([AnnotatedRegion(contours)], (height, width)))
    )


def _interpolate_contour(polygon: str) -> np.ndarray:
    """Samples the periodic cubic spline through the vertices of `polygon`, parameterized by chord length."""
    from scipy.interpolate import CubicSpline  # Slow to import.

    vertices = np.array(polygon.split(), float).reshape(-1, 2)
    closed = np.vstack([vertices, vertices[:1]])
    knots = np.cumsum([0, *np.linalg.norm(np.diff(closed, axis=0), axis=1)])
    positions = np.linspace(0, knots[-1], SAMPLES_PER_VERTEX * len(vertices), endpoint=False)
    return CubicSpline(knots, closed, bc_type="periodic")(positions)
