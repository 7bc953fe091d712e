"""The registry of benchmark sections, and the sections for training, evaluation and scoring."""

import functools
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import commands, formats, inputs, prediction, preparation, review_page, serving, startup
from benchmarks.harness import (
    BenchmarkCandidate,
    BenchmarkOptions,
    ResultRow,
    Timing,
    compare_candidates,
    start_candidate,
)

BenchmarkSection = Callable[[BenchmarkOptions], Iterator[ResultRow]]
TimingsByBaseline = dict[str, tuple[Timing, Timing]]


class WorkloadSpec(NamedTuple):
    image_size: int
    batch_size: int
    model_fields: dict[str, Any]  # The fields of `config.model` that differ from the recipe's.


WORKLOADS = {"mcan": WorkloadSpec(256, 8, {}), "lcaunet": WorkloadSpec(224, 4, {})}
SMOKE_TEST_WORKLOADS = {
    "mcan": WorkloadSpec(32, 2, {}),
    "lcaunet": WorkloadSpec(224, 1, {"width": 32, "edge_width": 4, "depths": (1, 1, 1, 1)}),
}
UNET_WORKLOADS = (
    *(WorkloadSpec(128, 8, {"width": width}) for width in (8, 16, 32)),
    WorkloadSpec(192, 5, {"width": 24}),
)
LIGHTWEIGHT_MODEL_NAMES = ("scsonet", "malunet", "ege_unet")
ENCODER_NAMES = ("mobilenetv3_large", "resnet18", "resnet50", "convnext_tiny", "swin_tiny")
UNTUNED_SHAPES_AND_BATCH_SIZES = (((128, 128), 32), ((384, 512), 5), ((256, 256), 1))
CHALLENGE_SCORER_SCRIPT = """
import pathlib, sys
from isic_challenge_scoring import SegmentationScore
print(SegmentationScore.from_dir(*map(pathlib.Path, sys.argv[1:])).to_string())
"""


def _compare_with_torch(factory: str, options: BenchmarkOptions, **kwargs: Any) -> TimingsByBaseline:
    """Compares the function `factory` of `jax_candidates` with that of `torch_baselines`, in each mode."""
    baselines = {
        mode: BenchmarkCandidate(f"torch_baselines:{factory}", kwargs | {"mode": mode})
        for mode in options.torch_modes
    }
    candidate = BenchmarkCandidate(f"jax_candidates:{factory}", kwargs)
    return compare_candidates(candidate, baselines, round_count=options.round_count)


def _to_rows(name: str, timings: TimingsByBaseline, *, item_count: int = 1) -> Iterator[ResultRow]:
    for baseline_name, (timing, baseline) in timings.items():
        yield ResultRow(name, baseline_name, timing.seconds / item_count, baseline.seconds / item_count)


def _get_workload(model_name: str, options: BenchmarkOptions) -> WorkloadSpec:
    return (SMOKE_TEST_WORKLOADS if options.is_smoke_test else WORKLOADS)[model_name]


def _get_step_kwargs(model_name: str, workload: WorkloadSpec) -> dict[str, Any]:
    size, batch_size, fields = workload
    return {"model_name": model_name, "shape": (size, size), "batch_size": batch_size, "model_fields": fields}


def _compare_steps(model_name: str, workload: WorkloadSpec, options: BenchmarkOptions) -> TimingsByBaseline:
    return _compare_with_torch("make_train_step", options, **_get_step_kwargs(model_name, workload))


def _benchmark_step(model_name: str, options: BenchmarkOptions) -> Iterator[ResultRow]:
    workload, mode = _get_workload(model_name, options), options.torch_modes[0]
    timings = _compare_steps(model_name, workload, options)
    yield from _to_rows(f"{model_name} step, {workload.image_size}², batch {workload.batch_size}", timings)
    timing, baseline = timings[mode]
    yield ResultRow(f"{model_name} step, peak memory", mode, timing.peak_bytes, baseline.peak_bytes, "GB")


def _benchmark_mobile_unet_step(options: BenchmarkOptions) -> Iterator[ResultRow]:
    timings = _compare_steps("mobile_unet", WorkloadSpec(192, 16, {}), options)
    yield from _to_rows("mobile_unet step, 192², batch 16", timings)


def _compare_with_fastest_mode(model_name: str, workload: WorkloadSpec, options: BenchmarkOptions) -> ResultRow:
    size, batch_size, fields = workload
    name = ", ".join([f"{model_name} step", *fields.values(), f"{size}²", f"batch {batch_size}"])
    rows = _to_rows(name, _compare_steps(model_name, workload, options))
    return min(rows, key=lambda row: (row.baseline_value or 0) / row.value)


def _benchmark_lightweight_steps(options: BenchmarkOptions) -> Iterator[ResultRow]:
    workload = WorkloadSpec(32, 2, {}) if options.is_smoke_test else WorkloadSpec(192, 12, {})
    for model_name in LIGHTWEIGHT_MODEL_NAMES:
        yield _compare_with_fastest_mode(model_name, workload, options)


def _benchmark_encoder_steps(options: BenchmarkOptions) -> Iterator[ResultRow]:
    size, batch_size = (32, 2) if options.is_smoke_test else (224, 8)
    for encoder in ("resnet18",) if options.is_smoke_test else ENCODER_NAMES:
        workload = WorkloadSpec(size, batch_size, {"encoder": encoder})
        yield _compare_with_fastest_mode("encoder_unet", workload, options)


def _benchmark_unet_step(options: BenchmarkOptions) -> Iterator[ResultRow]:
    for workload in UNET_WORKLOADS:
        size, batch_size, fields = workload
        name = f"user-defined U-Net of width {fields['width']}, step, {size}², batch {batch_size}"
        yield from _to_rows(name, _compare_steps("unet", workload, options))


def _benchmark_forward(model_name: str, options: BenchmarkOptions) -> Iterator[ResultRow]:
    shape = (WORKLOADS[model_name].image_size,) * 2
    timings = _compare_with_torch("make_forward_pass", options, model_name=model_name, shape=shape)
    yield from _to_rows(f"{model_name} forward, one image", timings)


def _benchmark_untuned_shapes(options: BenchmarkOptions) -> Iterator[ResultRow]:
    for shape, batch_size in UNTUNED_SHAPES_AND_BATCH_SIZES:
        kwargs = {"model_name": "mcan", "shape": shape, "batch_size": batch_size, "model_fields": {}}
        timings = _compare_with_torch("make_train_step", options, **kwargs)
        yield from _to_rows(f"mcan step, {shape[0]}×{shape[1]}, batch {batch_size}", timings)


def _benchmark_epoch(model_name: str, options: BenchmarkOptions, *, image_size: int = 0) -> Iterator[ResultRow]:
    """Trains with an empty cache and then a warm one. A baseline round runs before and after each training."""
    workload = _get_workload(model_name, options)
    workload = workload._replace(image_size=image_size or workload.image_size)
    size, batch_size, model_fields = workload
    steps_per_epoch = 125 if model_name == "mcan" else 3
    epoch_count = 8 if options.has_gpu else 1  # On a GPU, one epoch is too short to time externally.
    overrides = {"train.epochs": epoch_count, "train.batch_size": batch_size, "data.image_size": size}
    if model_name == "lcaunet":
        overrides |= {"pretrained.swin": "", **{f"model.{name}": value for name, value in model_fields.items()}}
    source = inputs.write_training_source(options.temp_directory / "data", count=steps_per_epoch * batch_size)
    commands.run_python([*commands.build_cli_arguments(model_name, source, overrides), "--mode=prepare"])

    def time_step(build_arguments: Callable[..., list[str]]) -> float:
        arguments, step_count = build_arguments(model_name, source, overrides), epoch_count * steps_per_epoch
        with tempfile.TemporaryDirectory(dir=options.temp_directory) as workdir:
            return commands.time_training(arguments, Path(workdir), step_count=step_count).step_seconds

    for mode in options.torch_modes:
        cases = {"through main.py": (commands.build_cli_arguments, options.round_count)}
        if mode == options.torch_modes[0] and not options.has_warm_cache:
            cases = {"empty cache": (commands.build_cli_arguments, 1), **cases}
            cases["through mcan_jax.train"] = (commands.build_api_arguments, 1)
        kwargs = _get_step_kwargs(model_name, workload) | {"mode": mode}
        with start_candidate(
            BenchmarkCandidate("torch_baselines:make_train_step", kwargs)
        ) as run_baseline_round:
            for case, (build_arguments, round_count) in cases.items():
                seconds, baseline_seconds = [], [run_baseline_round().seconds]
                for _ in range(round_count):
                    seconds.append(time_step(build_arguments))
                    baseline_seconds.append(run_baseline_round().seconds)
                name = f"{model_name} epoch at {size}², per step, {case}"
                yield ResultRow(name, mode, median(seconds), median(baseline_seconds))


def _benchmark_evaluation(model_name: str, options: BenchmarkOptions) -> Iterator[ResultRow]:
    image_count = 96 if model_name == "mcan" else 4
    source = inputs.write_training_source(options.temp_directory / "data", count=image_count)
    kwargs = {"model_name": model_name, "source": source, "image_size": WORKLOADS[model_name].image_size}
    timings = compare_candidates(
        BenchmarkCandidate("jax_candidates:make_evaluation", kwargs),
        {"eager": BenchmarkCandidate("torch_baselines:make_evaluation", kwargs)},
        round_count=options.round_count,
    )
    yield from _to_rows(f"{model_name} evaluation, per image", timings, item_count=image_count)


def _benchmark_scoring(options: BenchmarkOptions) -> Iterator[ResultRow]:
    """Times each command once. `--mode=eval` also prepares the data, scores contours and writes the report."""
    pairs, root = inputs.generate_pairs(inputs.NATIVE_SIZE), options.temp_directory

    def run_evaluation(mask_count: int) -> commands.CommandResult:
        source = inputs.write_scoring_source(root / str(mask_count), pairs, count=mask_count)
        flags = ["--mode=eval", f"--predictions={source / 'predictions'}", f"--output={source / 'scores'}"]
        return commands.run_python([*commands.build_cli_arguments("mcan", source, {}), *flags])

    small, large = run_evaluation(60), run_evaluation(600)
    baseline = commands.run_python(
        ["-c", CHALLENGE_SCORER_SCRIPT, root / "600/test/masks", root / "600/predictions"]
    )
    name = "scoring 600 synthetic masks of 12 megapixels"
    yield ResultRow(name, "the challenge's scorer", large.seconds, baseline.seconds, "s")
    yield ResultRow(f"{name}, private memory", "60 masks", large.private_bytes, small.private_bytes, "GB")


def _benchmark_leak_check(options: BenchmarkOptions) -> Iterator[ResultRow]:
    for stage in ("descriptor_extraction", "duplicate_search", "duplicate_grouping"):
        large, small = (
            BenchmarkCandidate(f"jax_candidates:make_{stage}", {"image_count": count})
            for count in (20_000, 2_000)
        )
        ((timing, baseline),) = compare_candidates(large, {"small": small}, round_count=1).values()
        name = f"leak check, 20,000 images: {stage.replace('_', ' ')}"
        yield ResultRow(name, "2,000 images", timing.seconds, baseline.seconds, "s")


def _benchmark_scaling(options: BenchmarkOptions) -> Iterator[ResultRow]:
    timings, batch_size = [], WORKLOADS["mcan"].batch_size
    overrides = {"train.epochs": 1, "train.batch_size": batch_size, "data.image_size": 128}
    for image_count in (16, 2_000, 20_000):  # The first run only warms the compilation cache.
        directory = options.temp_directory / str(image_count)
        source = inputs.write_training_source(directory / "data", count=image_count)
        arguments = commands.build_cli_arguments("mcan", source, overrides)
        commands.run_python([*arguments, "--mode=prepare"])
        timings.append(
            commands.time_training(arguments, directory / "run", step_count=image_count // batch_size)
        )
    _, small, large = timings
    yield ResultRow("20,000 images at 128², per step", "2,000 images", large.step_seconds, small.step_seconds)
    yield ResultRow(
        "20,000 images, private memory", "2,000 images", large.private_bytes, small.private_bytes, "GB"
    )


def _import_lazily(reference: str) -> BenchmarkSection:
    """Returns the section `module:function`, for modules whose imports the other sections must not pay for."""
    return lambda options: pkgutil.resolve_name(f"benchmarks.{reference}")(options)


SECTIONS: dict[str, BenchmarkSection] = {
    **{
        f"{model_name}-{name}": functools.partial(section, model_name)
        for model_name in WORKLOADS
        for name, section in {
            "step": _benchmark_step,
            "forward": _benchmark_forward,
            "epoch": _benchmark_epoch,
            "evaluation": _benchmark_evaluation,
        }.items()
    },
    "mcan-epoch-128": functools.partial(_benchmark_epoch, "mcan", image_size=128),  # The `mcan` recipe's size.
    "mobile_unet-step": _benchmark_mobile_unet_step,
    "lightweight-step": _benchmark_lightweight_steps,
    "encoder_unet-step": _benchmark_encoder_steps,
    "unet-step": _benchmark_unet_step,
    "mcan-start": startup.run_benchmark,
    "untuned": _benchmark_untuned_shapes,
    "preparation": preparation.run_benchmark,
    "prediction": prediction.run_benchmark,
    "formats": formats.run_benchmark,
    "forward": _import_lazily("onnx_files:benchmark_forward_pass"),
    "onnx": _import_lazily("onnx_files:benchmark_exported_files"),
    "store": _import_lazily("prediction_store:run_benchmark"),
    "batch": _import_lazily("batch:run_benchmark"),
    "review": review_page.run_benchmark,
    "serve": serving.run_benchmark,
    "scoring": _benchmark_scoring,
    "leaks": _benchmark_leak_check,
    "scaling": _benchmark_scaling,
}
