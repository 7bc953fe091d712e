"""Compares `--mode=batch` with `--mode=predict` on the same images and cores, and samples the job's memory."""

import contextlib
import io
import subprocess
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from PIL import Image

from benchmarks import commands, inputs
from benchmarks.harness import BenchmarkOptions, ResultRow

SAMPLE_INTERVAL_SECONDS = 1
IMAGE_COUNT_FACTOR, SMOKE_TEST_IMAGE_COUNT = 100, 40


class JobMeasurement(NamedTuple):
    seconds: float
    early_bytes: int  # Peak memory in the first half of the time after the first shard.
    late_bytes: int  # And in the second half.


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    root = options.temp_directory
    count = SMOKE_TEST_IMAGE_COUNT if options.is_smoke_test else IMAGE_COUNT_FACTOR * options.image_count
    directory = write_distinct_images(root / "images", count)
    with zipfile.ZipFile(root / "images.zip", "w") as archive:
        for path in directory.iterdir():
            archive.write(path, path.name)
    arguments = ["main.py", "--mode=predict", f"--input={directory}", f"--output={root}/predictions"]
    predict_seconds = commands.run_python(arguments).seconds
    for kind, source in (("directory", directory), ("zip archive", root / "images.zip")):
        job = measure_job(source, root / f"{kind} results")
        name = f"batch, {count:,} small synthetic images in a {kind}"
        yield ResultRow(name, "--mode=predict on the directory", job.seconds, predict_seconds, "s")
        yield ResultRow(
            f"{name}, peak memory in the second half", "first half", job.late_bytes, job.early_bytes, "GB"
        )


def write_distinct_images(directory: Path, count: int) -> Path:
    """Writes `count` JPEG files of 600×450 that differ, since `--mode=predict` tracks copies of an image."""
    directory.mkdir()
    images = [Image.open(io.BytesIO(content)).copy() for content, _ in inputs.generate_pairs((600, 450))]
    for index in range(count):
        image = images[index % len(images)].copy()
        for bit in range(count.bit_length()):
            image.paste("white" if index >> bit & 1 else "gray", (2 * bit, 0, 2 * bit + 2, 2))
        image.save(directory / f"{index}.jpg", quality=95)
    return directory


def measure_job(source: Path, output: Path) -> JobMeasurement:
    command = [sys.executable, "main.py", "--mode=batch", f"--input={source}", f"--output={output}"]
    start, samples = time.perf_counter(), []
    process = psutil.Popen(command, cwd=commands.REPOSITORY_ROOT, stdout=subprocess.DEVNULL)
    while True:
        try:
            exit_code = process.wait(SAMPLE_INTERVAL_SECONDS)
            break
        except psutil.TimeoutExpired:
            if samples or any(output.glob("*.parquet")):
                samples.append(read_tree_memory(process))
    if exit_code:
        raise RuntimeError(f"{command} failed")
    middle = len(samples) // 2
    return JobMeasurement(
        time.perf_counter() - start, max(samples[: middle + 1], default=1), max(samples[middle:], default=1)
    )


def read_tree_memory(process: psutil.Process) -> int:
    """Returns the anonymous RSS of `process` and its descendants, plus the largest mapping of shared memory.

    That mapping is Ray's object store. Reading the proportional set size would take CPU time from the job.
    """
    private_bytes = shared_bytes = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(OSError, IndexError):
                status = Path(f"/proc/{member.pid}/status").read_text()
                private, shared = (
                    int(status.split(key)[1].split()[0]) << 10 for key in ("RssAnon:", "RssShmem:")
                )
                private_bytes, shared_bytes = private_bytes + private, max(shared_bytes, shared)
    return private_bytes + shared_bytes
