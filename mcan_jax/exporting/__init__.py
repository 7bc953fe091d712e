"""Files for other programs: the standalone ONNX file and the model card."""

from mcan_jax import onnx as _onnx  # noqa: F401  Disables ONNX Runtime's telemetry before it is imported.
