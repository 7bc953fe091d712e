"""The public functions, which `mcan_jax` exports. Each checks its arguments and calls the layers below.

They validate a config once, and return their results instead of printing them. Their process-wide effects are
limited to disabling ONNX Runtime's telemetry and, in `train` on a CPU, tuning glibc's allocator.
"""
