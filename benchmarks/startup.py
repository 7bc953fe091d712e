"""Measures MCAN training's time from launch to the end of the first step, and its peak memory."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import commands, inputs
from benchmarks.harness import BenchmarkCandidate, BenchmarkOptions, ResultRow, start_candidate
from benchmarks.prediction import BASELINE_NAME, time_torch_script, write_largest_image

IMAGE_COUNT = 480  # The heap needs tens of steps to reach its steady size.


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    root = options.temp_directory
    source = inputs.write_training_source(root / "data", count=IMAGE_COUNT)
    image_directory = write_largest_image(inputs.load_native_pairs(options.isic_directory), root / "large")

    cache_directory = tempfile.mkdtemp(dir=root)
    cases = {  # The argument builder, the cache directory, the image size and the batch size.
        "empty cache": (commands.build_cli_arguments, cache_directory, 256, 8),
        "warm cache": (commands.build_cli_arguments, cache_directory, 256, 8),
        "mcan_jax.train": (commands.build_api_arguments, "", 256, 8),
        "160², batch 12, empty cache": (commands.build_cli_arguments, tempfile.mkdtemp(dir=root), 160, 12),
    }
    timings = {}
    for case, (build_arguments, cache, image_size, batch_size) in cases.items():
        overrides = {"train.epochs": 1, "train.batch_size": batch_size, "data.image_size": image_size}
        commands.run_python([*commands.build_cli_arguments("mcan", source, overrides), "--mode=prepare"])
        baseline_seconds = [time_torch_script(image_directory, "mcan", root)]
        timings[case] = commands.time_training(
            build_arguments("mcan", source, overrides),
            Path(tempfile.mkdtemp(dir=root)),
            step_count=IMAGE_COUNT // batch_size,
            JAX_COMPILATION_CACHE_DIR=cache,
        )
        baseline_seconds += [time_torch_script(image_directory, "mcan", root) for _ in range(2)]
        name = f"mcan, launch to first step, {case}"
        yield ResultRow(name, BASELINE_NAME, timings[case].first_step_seconds, median(baseline_seconds), "s")

    kwargs = {"model_name": "mcan", "shape": (256, 256), "batch_size": 8, "model_fields": {}, "mode": "eager"}
    with start_candidate(BenchmarkCandidate("torch_baselines:make_train_step", kwargs)) as run_round:
        baseline_bytes = run_round().peak_bytes
    for case in ("empty cache", "warm cache"):
        yield ResultRow(
            f"mcan training, peak memory, {case}", "eager", timings[case].peak_bytes, baseline_bytes, "GB"
        )
