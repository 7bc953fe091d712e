"""Times the forward pass and the exported ONNX files, against PyTorch's exports of the reference models."""

import functools
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import jax
import numpy as np
import torch
from torch import Tensor, nn

import mcan_jax
from benchmarks import mcan_torch, mobile_unet_torch, torch_references
from benchmarks.harness import BenchmarkOptions, ResultRow, Workload
from mcan_jax.config.building import build_model
from mcan_jax.exporting import onnx_file
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.models import interface
from mcan_jax.onnx.onnx_runtime import onnxruntime
from mcan_jax.storage.model_file import TrainedModel

REFERENCE_CLASSES = {"mcan": mcan_torch.MCAN, "mobile_unet": mobile_unet_torch.MobileUNet}
FORWARD_RECIPES = ("mcan_paper", "mobile_unet")
FORWARD_ROUND_COUNT, RUNS_PER_ROUND = 9, 50
EXPORT_CASES = (("mcan", 128), ("mcan", 256), ("mobile_unet", 192))
RUNS_PER_FILE, SESSIONS_PER_FILE = 300, 5


class ExportWrapper(nn.Module):
    """Maps uint8 pixels to probabilities, like this package's ONNX files, which also compute the confidence."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.model(pixels.permute(0, 3, 1, 2).float() / 255)
        return torch.sigmoid(outputs["mask"] if isinstance(outputs, dict) else outputs[:, 0])


def benchmark_forward_pass(options: BenchmarkOptions) -> Iterator[ResultRow]:
    """Times one image without TTA, as prediction runs it, against a session with default options."""
    for recipe in FORWARD_RECIPES:
        config = mcan_jax.get_config(recipe, {"predict.flips": False})
        name, size = config.model.name, config.data.image_size
        reference, baseline_path, pixels = _export_reference(name, size, options.temp_directory)
        model = TrainedModel.from_config(config, _convert_reference(reference, name, size).variables)
        workloads = (
            functools.partial(Segmenter(model, batched=False).compute_logits, pixels),
            functools.partial(onnxruntime.InferenceSession(baseline_path).run, None, {"pixels": pixels}),
        )
        rounds = [list(map(_time_round, workloads)) for _ in range(FORWARD_ROUND_COUNT)]
        yield ResultRow(f"{name} forward, one image at {size}²", "ONNX Runtime", *np.median(rounds, axis=0))


def _time_round(workload: Workload) -> float:
    time.sleep(0.2)  # The other session's threads spin for a while after its last run.
    durations = []
    for _ in range(RUNS_PER_ROUND):
        start = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start)
    return median(durations)


def benchmark_exported_files(options: BenchmarkOptions) -> Iterator[ResultRow]:
    """Measures the single-threaded CPU time per image of this package's export and of PyTorch's."""
    for name, size in EXPORT_CASES:
        reference, baseline_path, pixels = _export_reference(name, size, options.temp_directory)
        path = options.temp_directory / f"{name}{size}.onnx"
        onnx_file.export_onnx(_convert_reference(reference, name, size), path)
        case = f"ONNX Runtime, {type(reference).__name__} at {size}×{size}"
        yield ResultRow(case, "PyTorch's export", *_time_files([path, baseline_path], pixels))


def _export_reference(name: str, size: int, directory: Path) -> tuple[nn.Module, Path, np.ndarray]:
    """Returns a new reference model, its ONNX file and an input. A static batch of 1 avoids shape operators."""
    torch.manual_seed(0)
    reference, path = REFERENCE_CLASSES[name]().eval(), directory / f"{name}{size}_torch.onnx"
    pixels = np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)
    with warnings.catch_warnings(action="ignore"):
        inputs = (torch.from_numpy(pixels),)
        torch.onnx.export(ExportWrapper(reference).eval(), inputs, path, input_names=["pixels"], verbose=False)
    return reference, path, pixels


def _time_files(paths: list[Path], pixels: np.ndarray) -> list[float]:
    """Returns the median CPU time of each file. They run in random order, so load affects them equally."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # A session's speed varies by a few percent with its memory layout, so each file gets several sessions.
    session_paths = paths * SESSIONS_PER_FILE
    sessions = [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in session_paths]
    expected, *outputs = (session.run(None, {"pixels": pixels})[0] for session in sessions)
    assert all(np.abs(output - expected).max() < onnx_file.TOLERANCE for output in outputs)
    durations: dict[Path, list[float]] = {path: [] for path in paths}
    for index in np.random.default_rng(0).integers(len(sessions), size=RUNS_PER_FILE * len(paths)):
        sessions[index].run(None, {"pixels": pixels})  # Reloads its weights into the CPU cache.
        start = time.thread_time()
        sessions[index].run(None, {"pixels": pixels})
        durations[session_paths[index]].append(time.thread_time() - start)
    return list(map(median, durations.values()))


def _convert_reference(reference: nn.Module, name: str, size: int) -> TrainedModel:
    overrides = {"data.image_size": size, "predict.flips": False, "preprocess.standardise": "none"}
    config = mcan_jax.get_config(f"{name}:synthetic", overrides)
    shapes = interface.get_variable_shapes(build_model(config), image_size=size)
    # An untrained model's running mean is 0, and its running variance is 1.
    batch_stats = jax.tree.map_with_path(
        lambda path, leaf: np.full(leaf.shape, path[-1].key == "var", np.float32),
        interface.get_mutable_collections(shapes),
    )
    params = torch_references.to_flax_params(reference, shapes["params"])
    return TrainedModel.from_config(config, {"params": params, **batch_stats})
