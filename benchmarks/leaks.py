"""Measures the recall and the false positives of near-duplicate detection on transformed images.

    python -m benchmarks.leaks IMAGE_DIRECTORY [--odd] [--size=128] [--crowd=20000]

Every second image is transformed. Searching among the originals gives the recall. Searching among the other
images gives the false positives, which exclude images that already match there without a transform.
"""

import argparse
import functools
import io
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image

from benchmarks.inputs import encode_image
from lesion_io import file_listing
from lesion_io.duplicates import matching
from lesion_io.duplicates.matching import ImageDescriptors
from lesion_io.images import decoding

CROP_FRACTION = 0.15
ROTATION_DEGREES = 15


def flip_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Applies a random flip or rotation by a multiple of 90°."""
    return image.transpose(Image.Transpose(rng.integers(len(Image.Transpose))))


def crop_image(image: Image.Image, rng: Generator, *, kind: str) -> Image.Image:
    """Crops by `CROP_FRACTION`, at the edges that `kind` selects, and resizes to the original size."""
    if kind == "one side":
        left, top, right, bottom = rng.permutation([CROP_FRACTION, 0, 0, 0])
    elif kind == "every side":
        left = top = right = bottom = CROP_FRACTION
    else:
        left, top = CROP_FRACTION * (np.full(2, 0.5) if kind == "centred" else rng.random(2))
        right, bottom = CROP_FRACTION - left, CROP_FRACTION - top
    box = np.array([left, top, 1 - right, 1 - bottom]) * np.tile(image.size, 2)
    return image.resize(image.size, Image.Resampling.BILINEAR, tuple(box))


def rotate_image(image: Image.Image, rng: Generator, *, corners: str, expand: bool = False) -> Image.Image:
    """Rotates by ±`ROTATION_DEGREES`. `corners` is the fill color, or "mirrored" for reflection padding."""
    degrees = ROTATION_DEGREES * rng.choice([-1, 1])
    if corners != "mirrored":
        return image.rotate(degrees, Image.Resampling.BILINEAR, expand=expand, fillcolor=corners)
    margin = max(image.size) // 6
    padded = Image.fromarray(np.pad(image, [(margin, margin), (margin, margin), (0, 0)], "reflect"))
    box = (margin, margin, margin + image.width, margin + image.height)
    return padded.rotate(degrees, Image.Resampling.BILINEAR).crop(box)


def apply_all_transforms(image: Image.Image, rng: Generator) -> Image.Image:
    return flip_image(crop_image(rotate_image(image, rng, corners="black"), rng, kind="off centre"), rng)


TRANSFORMS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "resized to 64×48": lambda image, _: image.resize((64, 48)),
    "flipped or rotated by 90°": flip_image,
    "cropped, centred": functools.partial(crop_image, kind="centred"),
    "cropped, off centre": functools.partial(crop_image, kind="off centre"),
    "cropped on one side": functools.partial(crop_image, kind="one side"),
    "cropped on every side": functools.partial(crop_image, kind="every side"),
    "rotated, black corners": functools.partial(rotate_image, corners="black"),
    "rotated, white corners": functools.partial(rotate_image, corners="white"),
    "rotated, mirrored corners": functools.partial(rotate_image, corners="mirrored"),
    "rotated, on a larger canvas": functools.partial(rotate_image, corners="black", expand=True),
    "rotated, cropped and flipped": apply_all_transforms,
}


def compute_descriptors(images: Iterable[Image.Image], *, size: int, quality: int = 75) -> ImageDescriptors:
    """Returns the descriptors of `images`, after JPEG compression at `quality` and decoding at `size`."""
    jpegs = (encode_image(image, "JPEG", quality=quality) for image in images)
    return ImageDescriptors.from_images(decoding.decode_image(jpeg, size=size)[0] for jpeg in jpegs)


def generate_distractors(
    images: Sequence[Image.Image], count: int, rng: Generator, *, size: int
) -> ImageDescriptors:
    """Simulates a large dataset with `count` inverted random crops, which are not duplicates of `images`."""

    def crop_and_invert(image: Image.Image) -> np.ndarray:
        crop_size = rng.uniform(0.3, 0.7, 2) * image.size
        origin = rng.random(2) * (image.size - crop_size)
        box = (*origin, *origin + crop_size)
        return 255 - np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))

    return ImageDescriptors.from_images(crop_and_invert(images[index % len(images)]) for index in range(count))


def main(directory: Path, *, odd: bool, size: int, crowd: int) -> None:
    files = file_listing.list_directory_images(directory)
    images = [Image.open(io.BytesIO(file.read())).convert("RGB") for file in (files[1::2] if odd else files)]
    originals, rng = images[::2], np.random.default_rng(0)
    positives, negatives = (
        compute_descriptors(half, size=size, quality=95) for half in (originals, images[1::2])
    )
    has_duplicate = matching.find_duplicates(positives, references=negatives) >= 0
    print(
        f"{len(originals)} images. Unchanged, {has_duplicate.sum()} match one of the other {len(images) // 2}."
    )
    if crowd:
        distractors = generate_distractors(images, crowd - len(originals), rng, size=size)
        positives = ImageDescriptors(*map(np.concatenate, zip(positives, distractors, strict=True)))
        for name, search in {
            "Searching": functools.partial(matching.find_duplicates, references=positives),
            "Grouping": matching.find_duplicate_pairs,
        }.items():
            start = time.process_time()
            search(positives)
            print(f"{name} {crowd} images: {time.process_time() - start:.1f} CPU-seconds")
    hashes_only = positives._replace(keypoints=positives.keypoints[:0])
    print(f"{'':30}{'Recall':>8}{'False positives':>18}{'Recall without keypoints':>28}")
    for name, transform in TRANSFORMS.items():
        queries = compute_descriptors((transform(image, rng) for image in originals), size=size)
        recall, hash_recall = (
            np.mean(matching.find_duplicates(queries, references=references) >= 0)
            for references in (positives, hashes_only)
        )
        is_false_positive = (matching.find_duplicates(queries, references=negatives) >= 0) & ~has_duplicate
        print(f"{name:30}{recall:8.1%}{is_false_positive.sum():18}{hash_recall:28.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--odd", action="store_true", help="use only the images at odd indices, sorted by name")
    parser.add_argument("--size", type=int, default=128, help="the prepared image size (default: 128)")
    parser.add_argument("--crowd", type=int, default=0, help="add distractors up to this total image count")
    main(**vars(parser.parse_args()))
