"""Assigns pairs to splits and folds, keeping near-duplicates and the images of one patient together."""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Mapping, Sequence

import numpy as np

from lesion_io.duplicates import matching, perceptual_hash
from lesion_io.errors import DataError
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress
from tfds_isic.image_reader import ImageReader
from tfds_isic.manifest import SPLITS, ImageMaskPair, Manifest, PairsBySplit

PairGroup = Sequence[ImageMaskPair]  # Pairs that must be in the same split.
SPLIT_FRACTIONS = {"test": 0.2, "val": 0.1}
PROTOCOL_7_3_LABEL = "7:3 protocol"
TOO_FEW_GROUPS_MESSAGE = (
    "Duplicates and the images of one patient stay in one split, which leaves too few groups ({}) to fill "
    "every split. Add more images, or create the split directories yourself."
)
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Splitting:
    """Options for generating splits. They are the fields of config.data with the same names."""

    groups: str = ""
    group_duplicates: bool = True
    duplicate_search: str = "thorough"
    folds: int = 0
    fold: int = 1

    @property
    def label(self) -> str:
        return f"fold {self.fold} of {self.folds}" if self.folds else ""

    def generate_splits(
        self, manifest: Manifest, patients: Mapping[str, str], reader: ImageReader
    ) -> PairsBySplit:
        """Returns the predefined splits of `manifest` unchanged, and the others generated from groups."""
        held_out = manifest.generated_splits
        pooled = ("train", "val", *held_out) if self.folds else ("train", *held_out)
        pairs = [pair for split, pairs in manifest.splits.items() if split in pooled for pair in pairs]
        id_counts = collections.Counter(pair.id for pair in pairs)
        if repeated := [id for id, count in id_counts.items() if count > 1]:
            raise DataError(f"Folds pool the splits, but {repeated[0]} is the id of two images. Rename one.")
        groups = self._group_pairs(pairs, patients, reader) if pairs else []
        if self.folds:
            splits = _split_by_fold(groups, self.folds, self.fold)
            if not all(map(splits.get, SPLITS)):
                raise DataError(TOO_FEW_GROUPS_MESSAGE.format(len(groups)))
        else:
            splits = split_by_hash(groups, held_out=held_out)
            if len(groups) < len(pairs) and not all(map(splits.get, held_out)):
                log.warning(TOO_FEW_GROUPS_MESSAGE.format(len(groups)))  # Evaluation is still possible.
        return {split: pairs for split, pairs in manifest.splits.items() if split not in pooled} | splits

    def _group_pairs(
        self, pairs: Sequence[ImageMaskPair], patients: Mapping[str, str], reader: ImageReader
    ) -> list[PairGroup]:
        first_indices: dict[str, int] = {}
        edges = [
            (index, first_indices.setdefault(patients[pair.id], index))
            for index, pair in enumerate(pairs)
            if patients.get(pair.id)
        ]
        if self.group_duplicates:
            edges += self._find_duplicates(pairs, reader)
        groups = collections.defaultdict(list)
        for label, pair in zip(_find_connected_components(edges, len(pairs)), pairs, strict=True):
            groups[label].append(pair)
        return list(groups.values())

    def _find_duplicates(self, pairs: Sequence[ImageMaskPair], reader: ImageReader) -> list[tuple[int, int]]:
        """Returns the indices into `pairs` of each two near-duplicates."""
        images = map_in_threads(reader.read_for_search, [pair.image for pair in pairs])
        images = track_progress(images, label="Reading images", total=len(pairs))
        if self.duplicate_search == "upright":
            hashes = np.array(list(map(perceptual_hash.compute_hash, images)))
            return perceptual_hash.find_duplicate_pairs(hashes, same_orientation=True)
        ids = [pair.id for pair in pairs]
        originals = matching.find_variants(ids, references=ids)
        variants = [(index, original) for index, original in enumerate(originals) if original >= 0]
        return matching.find_duplicate_pairs(matching.ImageDescriptors.from_images(images)) + variants


def split_by_hash(groups: Sequence[PairGroup], *, held_out: Sequence[str]) -> PairsBySplit:
    """Fills the `held_out` splits in the order of the ids' SHA-256, which no seed or library changes."""
    remaining, pair_count, splits = _sort_by_hash(groups), sum(map(len, groups)), {}
    for split, fraction in SPLIT_FRACTIONS.items():
        if split not in held_out or len(remaining) < 2:
            continue
        capacity, selected = max(1, round(fraction * pair_count)), set()
        for index in reversed(range(1, len(remaining))):
            if len(remaining[index]) <= capacity:
                capacity -= len(remaining[index])
                selected.add(index)
        selected = selected or {min(range(len(remaining)), key=lambda index: len(remaining[index]))}
        splits[split] = [pair for index in sorted(selected) for pair in remaining[index]]
        remaining = [group for index, group in enumerate(remaining) if index not in selected]
    return {"train": [pair for group in remaining for pair in group], **splits}


def apply_7_3_protocol(manifest: Manifest) -> None:
    """Pools train and val and splits them 7:3, ignoring duplicates, as the code of MCAN's model family does."""
    pooled = [[pair] for split in ("train", "val") for pair in manifest.splits.get(split, [])]
    pairs = [pair for (pair,) in _sort_by_hash(pooled)]
    train_count = round(0.7 * len(pairs))
    manifest.splits |= {"train": pairs[:train_count], "val": pairs[train_count:]}
    manifest.generated_splits = ()
    manifest.notes.append(
        "In the 7:3 protocol, val both selects the checkpoint and gives the reported score, which biases it "
        "upward."
    )


def _split_by_fold(groups: Sequence[PairGroup], fold_count: int, fold_number: int) -> PairsBySplit:
    """Uses fold `fold_number`, counted from 1, as the test split, and a tenth of the other folds as val."""
    folds: list[list[PairGroup]] = [[] for _ in range(fold_count)]
    sizes = np.zeros(fold_count, int)
    for group in sorted(_sort_by_hash(groups), key=len, reverse=True):
        folds[smallest := sizes.argmin()].append(group)
        sizes[smallest] += len(group)
    test = [pair for group in folds.pop(fold_number - 1) for pair in group]
    return split_by_hash([group for fold in folds for group in fold], held_out=["val"]) | {"test": test}


def _sort_by_hash(groups: Sequence[PairGroup]) -> list[PairGroup]:
    return sorted(groups, key=lambda group: min(hashlib.sha256(pair.id.encode()).digest() for pair in group))


def _find_connected_components(edges: Sequence[tuple[int, int]], node_count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # Slow to import, and rarely needed.

    indices = np.array(edges, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), indices), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]
