"""Exports a model as a standalone ONNX file, and verifies it against JAX."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from lesion_io import filesystem
from lesion_io.errors import UserError
from lesion_io.images import decoding, synthetic_images
from mcan_jax.data.duplicates import RECORD_KEYS
from mcan_jax.exporting.prediction_graph import build_prediction_graph
from mcan_jax.inference.postprocessing import sigmoid
from mcan_jax.inference.tta import predict_with_tta
from mcan_jax.onnx import graph_generation, onnx_runtime
from mcan_jax.storage.model_file import METADATA_KEY, TrainedModel

TOLERANCE = 0.02  # MCAN's hard gate amplifies rounding errors.
VERIFICATION_BATCH_SIZE = 2  # Above 1, to exercise the dynamic batch size.
# Verification runs once, so compiler optimizations would cost more time than they save.
FAST_COMPILE_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
# The exceptions that the converters and ONNX Runtime raise for an unsupported operation.
UNSUPPORTED_OP_ERRORS = (
    NotImplementedError,
    runtime_errors.NotImplemented,
    runtime_errors.InvalidArgument,
    runtime_errors.InvalidGraph,
    runtime_errors.Fail,
)


def export_onnx(trained: TrainedModel, path: Path) -> float:
    """Writes `trained` to `path`, provided that ONNX Runtime reproduces JAX's probabilities.

    Returns:
        The maximum absolute difference between ONNX Runtime's and JAX's probabilities.
    """
    trained = trained.to_float32()
    pixels = _generate_verification_batch(trained.config.data.image_size)
    try:
        onnx_model = build_prediction_graph(trained)
        onnx.helper.set_model_props(onnx_model, _create_metadata(trained))
        content = onnx_model.SerializeToString()
        session = onnx_runtime.create_session(content, onnx_runtime.create_session_options(thread_count=1))
        (actual,) = session.run(["probability"], {"pixels": pixels})
    except UNSUPPORTED_OP_ERRORS as error:
        raise UserError(
            f"{trained.config.model.name} has an operation that cannot be converted to ONNX: {error}\n"
            "Replace that operation, or export to .safetensors."
        ) from None

    max_difference = float(np.abs(actual - _compute_jax_probability(trained, pixels)).max())
    if not max_difference <= TOLERANCE:
        raise UserError(
            f"{path} was not written: ONNX Runtime's probabilities differ from JAX's by {max_difference:.2g}, "
            f"and the tolerance is {TOLERANCE}. Export to .safetensors instead."
        )
    filesystem.write_atomic(path, content)
    return max_difference


def _compute_jax_probability(trained: TrainedModel, pixels: np.ndarray) -> np.ndarray:
    forward, _ = graph_generation.create_forward_fn(trained.config, with_clicks=False)
    jitted = functools.partial(jax.jit(forward, compiler_options=FAST_COMPILE_OPTIONS), trained.variables)
    predict_config, probabilities = trained.config.predict, []
    with jax.default_matmul_precision("highest"):
        for image in pixels:  # As in prediction, so that a model cannot mix the images of a batch.
            logits = predict_with_tta(
                lambda views: jax.device_get(jitted(views)), image[None], flips=predict_config.flips
            )
            probabilities.append(sigmoid(logits.at_level(predict_config.level)))
    return np.concatenate(probabilities)


def _create_metadata(trained: TrainedModel) -> dict[str, str]:
    """Omits the image descriptors, which only evaluation reads, and which can be larger than the weights."""
    descriptor_keys = {key for keys in RECORD_KEYS.values() for key in keys}
    metadata: dict[str, Any] = trained.get_metadata()
    metadata["training"] = [
        {key: value for key, value in run.items() if key not in descriptor_keys} for run in trained.training
    ]
    return {"threshold": str(trained.config.predict.threshold), METADATA_KEY: json.dumps(metadata)}


def _generate_verification_batch(size: int) -> np.ndarray:
    rngs = map(np.random.default_rng, range(VERIFICATION_BATCH_SIZE))
    return np.stack(
        [decoding.resize_image(synthetic_images.generate_sample(rng)[0], size=size) for rng in rngs]
    )
