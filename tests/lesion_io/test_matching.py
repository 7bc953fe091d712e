"""Near-duplicate detection by perceptual hash, keypoint descriptors and name."""

import hashlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks import leaks
from lesion_io.duplicates import keypoint_descriptors, matching, perceptual_hash
from lesion_io.images import synthetic_images
from lesion_io.images.decoding import decode_image
from tests.helpers.sources import encode_image


@pytest.fixture(scope="module")
def images():
    return [synthetic_images.generate_sample(np.random.default_rng(seed))[0] for seed in range(60)]


def hash_as_jpeg(image, size=128, **options):
    return perceptual_hash.compute_hash(decode_image(encode_image(image, "JPEG", **options), size=size)[0])


def test_hash_matches_resized_copies_and_no_other_images(images):
    originals = np.array([hash_as_jpeg(image, quality=95) for image in images])
    copies = np.array([hash_as_jpeg(image.resize((200, 130)), 224, quality=60) for image in images])
    assert perceptual_hash.find_duplicates(copies, references=originals[:40]).tolist() == [
        *range(40),
        *[-1] * 20,
    ]
    assert perceptual_hash.find_duplicate_pairs(originals) == []
    blank_hash = hash_as_jpeg(Image.new("RGB", (40, 40), "pink"))
    assert perceptual_hash.find_duplicate_pairs(np.array([blank_hash] * 2)) == []


def test_hash_equals_the_one_stored_in_model_files():
    pixels = (np.arange(64 * 64 * 3) ** 2 % 251).astype(np.uint8).reshape(64, 64, 3)
    assert hashlib.sha256(perceptual_hash.compute_hash(pixels)).hexdigest()[:12] == "2469c7002d94"


def test_keypoints_equal_those_stored_in_model_files():
    noise = np.frombuffer(hashlib.shake_128(b"skin").digest(32 * 32 * 3), np.uint8).reshape(32, 32, 3)
    actual = keypoint_descriptors.compute_descriptors(noise).view(keypoint_descriptors.KEYPOINT_DTYPE)[:2]
    assert actual.tolist() == [(134, 122, 65, 240, 9422194063361585847), (99, 140, 27, 18, 6324060148621235568)]


def test_hash_matches_every_flip_and_90_degree_rotation_across_blocks(images, monkeypatch):
    monkeypatch.setattr(perceptual_hash, "BLOCK_SIZE", 3)
    originals = np.array([hash_as_jpeg(image) for image in images[:7]])
    copies = np.array(
        [hash_as_jpeg(images[index].transpose(method)) for index, method in enumerate(Image.Transpose)]
    )
    assert perceptual_hash.find_duplicates(copies, references=originals).tolist() == list(range(7))
    hashes = np.concatenate([originals, copies])
    pairs = {tuple(sorted(pair)) for pair in perceptual_hash.find_duplicate_pairs(hashes)}
    assert pairs == {(index, index + 7) for index in range(7)}
    assert perceptual_hash.find_duplicate_pairs(hashes, same_orientation=True) == []


# Cropping every edge removes twice as much as the search is designed for.
@pytest.mark.parametrize("transform", [name for name in leaks.TRANSFORMS if "every" not in name])
def test_transformed_real_images_match_only_their_originals(assets, transform):
    paths = sorted((assets / "data/ham10000_val/images").iterdir())[:60]
    originals, rng = [Image.open(path) for path in paths], np.random.default_rng(0)
    copies = leaks.compute_descriptors(
        (leaks.TRANSFORMS[transform](image, rng) for image in originals), size=128
    )
    matches = matching.find_duplicates(copies, references=leaks.compute_descriptors(originals[:40], size=224))
    assert np.mean(matches[:40] == range(40)) >= 0.8
    assert all(match in (-1, index) for index, match in enumerate(matches))


def test_cropped_and_rotated_copy_is_paired_with_its_original(images):
    rng = np.random.default_rng(0)
    copies = [leaks.apply_all_transforms(image, rng) for image in images[:20]]
    descriptors = leaks.compute_descriptors([*images, *copies], size=128)
    pairs = {tuple(sorted(pair)) for pair in matching.find_duplicate_pairs(descriptors)}
    assert pairs <= {(index, index + 60) for index in range(20)} and len(pairs) >= 16


def test_shared_watermark_gives_no_keypoint_match(images):
    watermarked = [image.resize((256, 256)) for image in images]
    for image in watermarked:
        ImageDraw.Draw(image).text(
            (128, 128), "Skin clinic", "white", font_size=20, anchor="mm", stroke_width=1
        )
    descriptors = leaks.compute_descriptors(watermarked, size=128)
    assert matching.find_duplicate_pairs(descriptors) == perceptual_hash.find_duplicate_pairs(
        descriptors.hashes
    )


def test_ellipses_and_blank_images_give_no_keypoint_match():
    images, rng = [Image.new("RGB", (128, 128), "pink") for _ in range(40)], np.random.default_rng(0)
    for image in images[2:]:
        ImageDraw.Draw(image).ellipse((*rng.integers(10, 50, 2), *rng.integers(80, 120, 2)), "brown")
    descriptors = leaks.compute_descriptors(images, size=128)
    assert matching.find_duplicate_pairs(descriptors) == perceptual_hash.find_duplicate_pairs(
        descriptors.hashes
    )
    blank_descriptors = leaks.compute_descriptors(images[:2], size=128)
    assert matching.find_duplicates(blank_descriptors, references=blank_descriptors).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("image_id", "expected"),
    [
        (f"ISIC_1_jpg.rf.{'a1' * 16}", "ISIC_1"),
        (f"a.b_PNG.rf.{'a1' * 16}_jpg.rf.{'b2' * 16}", "a.b"),
        (f"mole_jpeg-rf-{'a1' * 16}", "mole"),
        ("scan.rf.2", ""),
    ],
)
def test_original_name_is_parsed_from_roboflow_id(image_id, expected):
    assert matching.get_original_name(image_id) == expected
