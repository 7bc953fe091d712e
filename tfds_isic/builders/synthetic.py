"""Synthetic lesions, for demos and tests. Scores on them say nothing about real skin."""

import functools
import io
from pathlib import Path, PurePath
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from lesion_io.file_listing import SourceFile
from lesion_io.images import synthetic_images
from tfds_isic.builders.base import LesionBuilder
from tfds_isic.manifest import SPLITS, ImageMaskPair, Manifest

SPLIT_SIZES = {"demo": {"train": 640, "val": 60, "test": 100}, "small": {"train": 96, "val": 10, "test": 20}}


class SyntheticLesions(LesionBuilder):
    """Seeded images with several skin tones, irregular and low-contrast lesions, hair and vignettes."""

    TITLE = "synthetic lesions"
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name=name, description=f"{sum(sizes.values())} synthetic images.")
        for name, sizes in SPLIT_SIZES.items()
    ]

    def __init__(self, **options: Any) -> None:
        # The images are generated, so any existing directory will do. It is not part of the dataset's name.
        options["source"] = Path(__file__).parents[1]
        super().__init__(**options)

    def list_pairs(self, source: Path) -> Manifest:
        sizes = SPLIT_SIZES[self.variant]
        return Manifest(
            {split: [_make_pair(split, index) for index in range(sizes[split])] for split in SPLITS}
        )


def _make_pair(split: str, index: int) -> ImageMaskPair:
    id = f"synthetic_{split}_{index:04d}"
    seed = (SPLITS.index(split), index)
    image = SourceFile(PurePath(id), synthetic_images.VERSION, lambda: _encode_sample(seed)[0])
    mask = SourceFile(PurePath(f"{id}_mask"), synthetic_images.VERSION, lambda: _encode_sample(seed)[1])
    return ImageMaskPair(id, image, mask)


@functools.lru_cache(maxsize=32)  # An image and its mask are read consecutively.
def _encode_sample(seed: tuple[int, int]) -> list[bytes]:
    encoded = []
    for image in synthetic_images.generate_sample(np.random.default_rng(seed)):
        buffer = io.BytesIO()
        image.save(buffer, "BMP")
        encoded.append(buffer.getvalue())
    return encoded
