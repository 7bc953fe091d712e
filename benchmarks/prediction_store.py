"""The CPU time and memory of a save, a correction and a one-image command, in a large and a small directory."""

import contextlib
import functools
import hashlib
import itertools
import multiprocessing
import os
import re
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import mcan_jax
from benchmarks import inputs
from benchmarks.harness import BenchmarkOptions, ResultRow
from lesion_io.filesystem import get_stat_signature
from mcan_jax.api.prediction import SavablePredictor
from mcan_jax.prediction_store import record_queries
from mcan_jax.prediction_store.bulk_prediction import predict_all
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from mcan_jax.prediction_store.record_store import RecordStore

SMALL_RECORD_COUNT, LARGE_RECORD_COUNT = 100, 200_000
IMAGE_SIZE, ORIGINAL_COUNT = (
    (256, 192),
    8,
)  # The images are small, so that the store's share of the cost is large.
SAMPLES_PER_ROUND = 7
# The correction is last, since it leaves the rewrite of the tables pending.
OPERATIONS = {
    "save": "`result.save`, with a COCO file",
    "command": "predicting one more image",
    "correction": "a correction, as on the review page",
}
_image_numbers = itertools.count()


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    """Each directory has its own process. They take turns, and each operation opens the directory again."""
    counts = 2 * SMALL_RECORD_COUNT if options.is_smoke_test else LARGE_RECORD_COUNT, SMALL_RECORD_COUNT
    roots = [options.temp_directory / str(count) for count in counts]
    for root, count in zip(roots, counts, strict=True):
        create_filled_directory(root, count, image_size=IMAGE_SIZE, with_coco=True)
    prefix, baseline_name = f"store, {counts[0]:,} records", f"{counts[1]} records"
    with contextlib.ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in roots
        ]

        def measure_both(operation: str, *, trace_memory: bool = False) -> list[float]:
            return [
                pool.submit(_measure_operation, root, operation, trace_memory).result()
                for pool, root in zip(pools, roots, strict=True)
            ]

        for operation, description in OPERATIONS.items():
            measure_both(operation)  # Warm-up.
            samples = [measure_both(operation) for _ in range(SAMPLES_PER_ROUND * options.round_count)]
            large, small = map(statistics.median, zip(*samples, strict=True))
            yield ResultRow(f"{prefix}: {description}, CPU time", baseline_name, large, small)
            large, small = measure_both(operation, trace_memory=True)
            yield ResultRow(
                f"{prefix}: {description}, peak Python allocation", baseline_name, large, small, "GB"
            )
        large, small = (pool.submit(_read_peak_rss).result() for pool in pools)
        yield ResultRow(f"{prefix}: peak RSS over all three", baseline_name, large, small, "GB")


def create_filled_directory(
    root: Path, record_count: int, *, image_size: tuple[int, int] = (1024, 768), with_coco: bool = False
) -> Path:
    """Fills root/images and root/predictions, and returns the latter.

    It predicts a few synthetic images, and repeats their records. The copies are hard links, with distinct
    checksums.
    """
    contents = [image for image, _ in inputs.generate_pairs(image_size, count=ORIGINAL_COUNT)]
    images, output = (
        inputs.write_repeated_files(contents, root / "images", "{}.jpg", record_count),
        root / "predictions",
    )
    original_paths = [images / f"{index}.jpg" for index in range(min(record_count, len(contents)))]
    predict_all(_load_predictor(), original_paths, output, save="coco" if with_coco else ()).check()
    directory = PredictionDirectory(output)
    originals = list(directory.list_records())
    with RecordStore(output).database.write() as connection:
        revision = record_queries.increment_revision(connection)
        record_queries.invalidate_exports(connection)
        for index in range(len(originals), record_count):
            original, path = originals[index % len(originals)], images / f"{index}.jpg"
            checksum = hashlib.sha256(path.name.encode()).hexdigest()
            record = original._replace(
                id=0,
                name=str(index),
                file=str(path),
                image_path=f"../images/{path.name}",
                image_signature=get_stat_signature(path),
                image_checksum=checksum,
                image_identity=checksum,
            )
            os.link(output / original.mask, output / record.mask)
            connection.execute(
                "INSERT INTO polygon_cache SELECT ?, mask_checksum, polygons FROM polygon_cache "
                "WHERE record_id = ?",
                (record_queries.save_record(connection, record, revision), original.id),
            )
    directory.export()
    return output


@functools.cache
def _load_predictor() -> SavablePredictor:
    return mcan_jax.load()


def _measure_operation(root: Path, operation: str, trace_memory: bool) -> float:
    """Returns the operation's CPU seconds on all threads, or its peak allocation in bytes."""
    run_operation = _prepare_operation(root, operation)
    if trace_memory:
        tracemalloc.start()
        run_operation()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes
    time.sleep(0.1)  # ONNX Runtime's threads spin for a moment after a prediction.
    start_time = time.process_time()
    run_operation()
    return time.process_time() - start_time


def _prepare_operation(root: Path, operation: str) -> Callable[[], object]:
    output, number = root / "predictions", next(_image_numbers)
    if operation == "correction":
        record = PredictionDirectory(output, defer_exports=True).get_record(str(number % SMALL_RECORD_COUNT))
        assert record
        mask = np.zeros((record.height, record.width), bool)
        mask[20:100, 20 : 60 + number % 150] = True
        return lambda: PredictionDirectory(output, defer_exports=True).correct(
            record.id, mask, expected_checksum=record.mask_checksum
        )
    with Image.open(root / "images/0.jpg") as image:
        image.rotate(number + 1, fillcolor=image.getpixel((0, 0))).save(path := root / f"new-{number}.jpg")
    if operation == "command":
        return lambda: predict_all(_load_predictor(), [path], output).check()
    result = _load_predictor().predict(path)
    return lambda: result.save(output)


def _read_peak_rss() -> int:
    """Reads Linux's high-water mark. `ru_maxrss` would include that of the parent process."""
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(match[1]) if match else 0
