"""Times prediction commands end to end, against a minimal PyTorch script with the same architecture."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import commands, inputs
from benchmarks.harness import BenchmarkOptions, ResultRow

BASELINE_NAME = "PyTorch script"
PREDICT_SCRIPT = "import sys, mcan_jax; mcan_jax.load().predict(sys.argv[1]).save(sys.argv[2])"
# Writes MCAN at a size that has no bundled graph, and again as a user-defined model, which JAX compiles.
WRITE_MODELS_SCRIPT = """
import sys
from pathlib import Path
from mcan_jax.storage import model_file, sources
model = sources.read_model("bundled")
model.config.data.image_size = 160
model_file.write_model_file(model, Path(sys.argv[1]))
model.config.model.name = "mcan_jax.models.mcan:MCAN"
model_file.write_model_file(model, Path(sys.argv[2]))
"""


def write_largest_image(pairs: list[inputs.EncodedPair], directory: Path) -> Path:
    """Creates `directory` with only the largest image file of `pairs`."""
    return inputs.write_repeated_files([max((image for image, _ in pairs), key=len)], directory, "{}.jpg", 1)


def time_torch_script(image_directory: Path, model_name: str, temp_directory: Path) -> float:
    output_directory = tempfile.mkdtemp(dir=temp_directory)
    arguments = ["-m", "benchmarks.torch_predict", image_directory, output_directory, model_name]
    return commands.run_python(arguments).seconds


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    root, count, kind = options.temp_directory, options.image_count, options.image_kind
    large_pairs, small_pairs = (
        inputs.load_native_pairs(options.isic_directory),
        inputs.generate_pairs((600, 450)),
    )
    make_directory = functools.partial(tempfile.mkdtemp, dir=root)

    def write_images(name: str, pairs: list[inputs.EncodedPair], count: int) -> Path:
        return inputs.write_repeated_files([image for image, _ in pairs], root / name, "{}.jpg", count)

    def predict(images: Path, model: str = "bundled-large", *, cold: bool = False) -> commands.CommandResult:
        flags = [f"--model={model}", "--trust-model-code", f"--input={images}", f"--output={make_directory()}"]
        cache = make_directory() if cold else f"{root}/cache"
        return commands.run_python(["main.py", "--mode=predict", *flags], JAX_COMPILATION_CACHE_DIR=cache)

    large, small = write_largest_image(large_pairs, root / "large"), write_images("small", small_pairs, 1)
    model_paths = {
        "MCAN at 160²": f"{root}/resized.safetensors",
        "user-defined MCAN": f"{root}/user.safetensors",
    }
    commands.run_python(["-c", WRITE_MODELS_SCRIPT, *model_paths.values()])
    cases = {  # The command, and the baseline's images and model.
        f"one large {kind} image, empty cache": (lambda: predict(large, cold=True), large, "mobile_unet"),
        f"one large {kind} image, warm cache": (lambda: predict(large), large, "mobile_unet"),
        "one small synthetic image, warm cache": (lambda: predict(small), small, "mobile_unet"),
        "one large image, Python API": (
            lambda: commands.run_python(["-c", PREDICT_SCRIPT, large / "0.jpg", make_directory()]),
            large,
            "mobile_unet",
        ),
        "one large image, bundled MCAN": (lambda: predict(large, "bundled"), large, "mcan"),
    }
    for name, model_path in model_paths.items():
        predict(small, model_path)  # Warms the cache.
        for cache_state, cold in (("empty", True), ("warm", False)):
            command = functools.partial(predict, large, model_path, cold=cold)
            cases[f"one large image, {name}, {cache_state} cache"] = (command, large, "mcan")
    for name, (command, images, model_name) in cases.items():
        rounds = [
            (command().seconds, time_torch_script(images, model_name, root)) for _ in range(options.round_count)
        ]
        yield ResultRow(f"prediction, {name}", BASELINE_NAME, *map(median, zip(*rounds, strict=True)), "s")

    results = {}
    for name, images in {
        f"{count} {kind} images": write_images("many_large", large_pairs, count),
        f"{5 * count} small synthetic images": write_images("many_small", small_pairs, 5 * count),
    }.items():
        results[images.name] = result = predict(images)
        baseline_seconds = time_torch_script(images, "mobile_unet", root)
        yield ResultRow(f"prediction, {name}", BASELINE_NAME, result.seconds, baseline_seconds, "s")
    baseline_bytes = predict(write_images("few_large", large_pairs, count // 5)).private_bytes
    name = f"prediction, {count} images, private memory"
    yield ResultRow(name, f"{count // 5} images", results["many_large"].private_bytes, baseline_bytes, "GB")
