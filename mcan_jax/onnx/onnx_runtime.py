"""Creates ONNX Runtime sessions on the CPU, with telemetry disabled."""

import os

import onnxruntime

LOG_SEVERITY_ERROR = 3


def create_session_options(*, thread_count: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, LOG_SEVERITY_ERROR
    # Otherwise its threads busy-wait after a run, on the cores that decode the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A model file can bring its own graph, which must not read local files as external weights.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    return options


def create_session(graph: str | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    """Creates a session from `graph`, which is a file path or a serialized model."""
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # The caller may have imported onnxruntime before this package.
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
