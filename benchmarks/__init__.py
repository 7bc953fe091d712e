"""Speed and quality benchmarks, and the PyTorch reference models that they and the tests compare against.

Run `python -m benchmarks` from the repository root. docs/speed.md describes the sections and the method.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # PyTorch's ONNX exporter imports ONNX Runtime itself.
