"""The hashes that identify a source: by file metadata, which is fast, and by file content, which is exact.

The hashed text is a stored format. Any change to it renames every prepared dataset.
"""

import contextlib
import hashlib
from collections.abc import Mapping

from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.images import dicom, formats, rotation
from lesion_io.masks import mask_values
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress
from tfds_isic.manifest import ImageMaskPair, Manifest, PairsBySplit
from tfds_isic.prepared_datasets import Reading
from tfds_isic.splitting import Splitting

READER_VERSION = 3  # Increment it when the same files are decoded differently.
# Increment it when annotations are rasterized differently. Datasets whose masks stay the same are reused.
ANNOTATION_VERSION = 2


def compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def compute_source_signature(
    manifest: Manifest, reading: Reading, splitting: Splitting | None, groups: Mapping[str, str]
) -> str:
    """Returns a hash that changes whenever a file is added, removed, modified or moved to another split.

    Args:
        manifest: The source's files. Only their stat signatures are used.
        reading: The options for reading them.
        splitting: The options for generating splits, or None if the manifest's splits are used as they are.
        groups: The patient or lesion of each id, which `splitting` keeps together.
    """
    files = [
        (split, pair.id, pair.image.stat_signature, pair.mask.stat_signature)
        for split, pairs in manifest.splits.items()
        for pair in pairs
    ]
    signature = compute_short_hash(repr((files, manifest.unpaired, manifest.ambiguous)))
    if splitting:
        options = _format_values(
            groups="",  # The table's path does not matter, since its content is hashed.
            group_duplicates=splitting.group_duplicates,
            duplicate_search=splitting.duplicate_search,
            folds=splitting.folds,
            fold=splitting.fold,
        )
        signature = compute_short_hash(f"('{signature}', Splitting({options}), {sorted(groups.items())})")
    if manifest.has_annotations:
        signature = compute_short_hash(f"{signature} {ANNOTATION_VERSION}")
    options = _format_values(**reading.to_dict())
    return compute_short_hash(f"('{signature}', {READER_VERSION}, Reading({options}))")


def _format_values(**values: str | int) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


class ContentDigest:
    """Accumulates the hash of a dataset's splits, ids and file contents, which does not depend on any path."""

    def __init__(self, reading: Reading) -> None:
        orientation = "/stored" if reading.mask_orientation == "stored" else ""
        self._hash = hashlib.sha256((reading.lesion_value + orientation).encode())

    def add_pair(self, split: str, id: str, pair_digest: bytes) -> None:
        """Adds one example. `pair_digest` is the SHA-256 of the image's bytes followed by the mask's."""
        self._hash.update(f"{split}/{id}/".encode() + pair_digest)

    def to_hex(self) -> str:
        return self._hash.hexdigest()[:16]


def compute_content_digest(splits: PairsBySplit, reading: Reading) -> str:
    """Returns the digest that preparing `splits` would store, without decoding any image."""
    digest = ContentDigest(reading)
    for split, pairs in splits.items():
        hashes = track_progress(map_in_threads(_hash_pair, pairs), label=f"Hashing {split}", total=len(pairs))
        for pair, pair_digest in zip(pairs, hashes, strict=True):
            digest.add_pair(split, pair.id, pair_digest)
    return digest.to_hex()


def _hash_pair(pair: ImageMaskPair) -> bytes:
    with contextlib.suppress(DataError), wrap_read_errors(pair.image.path):  # Preparation reports the error.
        return hashlib.sha256(pair.image.read() + pair.mask.read()).digest()
    return b""


def has_dicom_or_ambiguous_orientation(manifest: Manifest) -> bool:
    """Returns whether any pair is of a kind that release 0.3.0, with the same READER_VERSION, could misread."""
    results = map_in_threads(_is_dicom_or_ambiguous, manifest.pairs)
    return any(track_progress(results, label="Checking images", total=len(manifest.pairs)))


def _is_dicom_or_ambiguous(pair: ImageMaskPair) -> bool:
    with contextlib.suppress(DataError), wrap_read_errors(pair.image.path):
        if dicom.is_dicom(encoded := pair.image.read()):
            return True
        image = formats.open_image(encoded)
        return (
            rotation.is_shape_preserving(formats.get_orientation(image), (image.height, image.width))
            and not mask_values.decode_mask(pair.mask.read(), by_index=True).has_known_orientation
        )
    return False
