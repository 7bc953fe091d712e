"""Times dataset preparation, with predefined and generated splits, against a Pillow loop that only resizes."""

import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import inputs
from benchmarks.harness import BenchmarkCandidate, BenchmarkOptions, ResultRow, Workload, compare_candidates

# The sizes of the default model and of the MCAN paper. At 256, the duplicate search decodes most JPEGs again.
IMAGE_SIZES = (192, 256)


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    root, pairs = options.temp_directory, inputs.load_native_pairs(options.isic_directory)
    inputs.write_split(root / "predefined/train", pairs[2:], count=len(pairs) - 2)
    inputs.write_split(root / "predefined/val", pairs[:2], count=2)
    inputs.write_split(root / "generated", pairs, count=len(pairs))
    for image_size, split_kind in itertools.product(IMAGE_SIZES, ("predefined", "generated")):
        kwargs = {"source": root / split_kind, "image_size": image_size}
        timing, baseline = compare_candidates(
            BenchmarkCandidate("preparation:make_preparation", kwargs),
            {"Pillow": BenchmarkCandidate("preparation:make_pillow_loop", kwargs)},
            round_count=options.round_count,
        )["Pillow"]
        name = f"preparation at {image_size}², {split_kind} splits, per {options.image_kind} pair"
        yield ResultRow(name, "Pillow", timing.seconds / len(pairs), baseline.seconds / len(pairs))


def make_preparation(source: Path, image_size: int) -> Workload:
    """Returns a workload that prepares `source` into a new data directory."""
    import tensorflow_datasets as tfds

    from mcan_jax.data.loading import prepare_dataset
    from mcan_jax.runtime import settings

    settings.configure()
    logging.disable(logging.WARNING)

    def prepare() -> None:
        tfds.core.constants.DATA_DIR = tempfile.mkdtemp(dir=source.parent)
        prepare_dataset("folder", str(source), image_size)
        shutil.rmtree(tfds.core.constants.DATA_DIR)

    return prepare


def make_pillow_loop(source: Path, image_size: int) -> Workload:
    """Returns a workload that decodes and resizes each image and mask, and stores nothing."""
    paths, size = sorted(source.rglob("*.*")), (image_size, image_size)
    return lambda: [np.asarray(Image.open(path).resize(size, Image.Resampling.BILINEAR)) for path in paths]
