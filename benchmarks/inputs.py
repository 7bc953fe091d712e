"""Input data for the benchmarks. Most is synthetic, because run time hardly depends on image content."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

EncodedPair = tuple[bytes, bytes]  # A JPEG image and its PNG mask.
DISTINCT_IMAGE_COUNT = 20
NATIVE_SIZE = (4288, 2848)


def make_random_batch(shape: tuple[int, int], batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns uint8 noise images with the (height, width) `shape`, and centered rectangular masks."""
    masks = np.zeros((batch_size, *shape), np.uint8)
    masks[:, shape[0] // 4 : -shape[0] // 4, shape[1] // 4 : -shape[1] // 4] = 1
    return np.random.default_rng(0).integers(0, 256, (batch_size, *shape, 3), np.uint8), masks


def encode_image(image: Image.Image, format: str, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def generate_pairs(size: tuple[int, int], *, count: int = DISTINCT_IMAGE_COUNT) -> list[EncodedPair]:
    """Returns `count` synthetic pairs with the (width, height) `size`."""
    from lesion_io.images import synthetic_images

    samples = (synthetic_images.generate_sample(np.random.default_rng(seed)) for seed in range(count))
    return [
        (
            encode_image(image.resize(size), "JPEG", quality=95),
            encode_image(mask.convert("L").resize(size, Image.Resampling.NEAREST), "PNG"),
        )
        for image, mask in samples
    ]


def load_native_pairs(isic_directory: Path | None, *, count: int | None = 40) -> list[EncodedPair]:
    """Returns the first `count` pairs in `isic_directory`, or synthetic 12-megapixel pairs if it is None."""
    if not isic_directory:
        return generate_pairs(NATIVE_SIZE)
    masks = {
        path.stem.removesuffix("_segmentation"): path for path in isic_directory.rglob("*_segmentation.png")
    }
    images = sorted(path for path in isic_directory.rglob("*.jpg") if path.stem in masks)[:count]
    return [(image.read_bytes(), masks[image.stem].read_bytes()) for image in images]


def write_split(directory: Path, pairs: list[EncodedPair], *, count: int) -> Path:
    """Writes `count` pairs to images/ and masks/ in `directory`, cycling through `pairs`."""
    images, masks = zip(*pairs, strict=True)
    write_repeated_files(images, directory / "images", directory.name + "{}.jpg", count)
    write_repeated_files(masks, directory / "masks", directory.name + "{}.png", count)
    return directory


def write_training_source(directory: Path, *, count: int) -> Path:
    """Writes a data source with `count` small training pairs and two validation pairs."""
    pairs = generate_pairs((256, 192))
    write_split(directory / "train", pairs, count=count)
    write_split(directory / "val", pairs, count=2)
    return directory


def write_scoring_source(directory: Path, pairs: list[EncodedPair], *, count: int) -> Path:
    """Writes a test split with ISIC's file names, and predictions/ with shifted and rotated masks."""
    images, masks = zip(*pairs, strict=True)
    predictions = [
        encode_image(Image.open(io.BytesIO(mask)).rotate(15, translate=(90, 60)), "PNG") for mask in masks
    ]
    write_repeated_files(images, directory / "test/images", "ISIC_{:07d}.jpg", count)
    write_repeated_files(masks, directory / "test/masks", "ISIC_{:07d}_segmentation.png", count)
    write_repeated_files(predictions, directory / "predictions", "ISIC_{:07d}_segmentation.png", count)
    return directory


def write_repeated_files(contents: Sequence[bytes], directory: Path, name_template: str, count: int) -> Path:
    """Creates `directory` with `count` files. Those beyond `contents` are hard links to the first ones."""
    directory.mkdir(parents=True)
    for index in range(count):
        path = directory / name_template.format(index)
        if index < len(contents):
            path.write_bytes(contents[index])
        else:
            os.link(directory / name_template.format(index % len(contents)), path)
    return directory
