"""ONNX graphs of the models: generation, caching and ONNX Runtime sessions.

Prediction imports this package, so this module must not import JAX or onnx.
"""

import os

# ONNX Runtime's official builds send usage events unless this is set when they load. Here it is set before any
# submodule imports onnxruntime, whether directly or through jax2onnx.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
