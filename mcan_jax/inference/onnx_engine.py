"""Runs a model in ONNX Runtime, from a weightless graph and the model's weights."""

import os
import threading
import weakref
from typing import ClassVar

import numpy as np

from lesion_io.parallel import CPU_COUNT
from mcan_jax.inference.tta import Logits, predict_with_tta
from mcan_jax.onnx import onnx_runtime
from mcan_jax.onnx.onnx_runtime import onnxruntime
from mcan_jax.storage.model_file import TrainedModel

MAX_THREAD_COUNT = 4  # The operators for one image are too short to benefit from more.


class OnnxEngine:
    batch_size = 1
    _instances: ClassVar[weakref.WeakSet[OnnxEngine]] = weakref.WeakSet()

    def __init__(self, trained: TrainedModel, graph: bytes, *, with_clicks: bool = False) -> None:
        self._graph, self._flips = graph, trained.config.predict.flips
        # The weights are copied, because training donates their buffers to the next step.
        weights = trained.get_graph_weights(with_clicks=with_clicks)
        self._weights = {name: tensor.copy() for name, tensor in weights.items()}
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}  # By thread count.
        self._lock = threading.Lock()
        self._instances.add(self)

    @classmethod
    def close_sessions(cls) -> None:
        """Closes the sessions of all engines. Each engine reopens its session on the next call."""
        for engine in list(cls._instances):
            with engine._lock:
                engine._sessions.clear()

    def __call__(self, pixels: np.ndarray, click_maps: np.ndarray | None = None) -> Logits:
        if click_maps is None:
            return predict_with_tta(self._run_batch, pixels, flips=self._flips)
        # A click takes few passes, and more threads would busy-wait for more CPU time than they save.
        session = self._get_session(thread_count=1)
        logits, slopes = session.run(None, {"pixels": pixels, "click_maps": click_maps})
        return Logits(logits[:, None], slopes)

    def _run_batch(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Worker threads already run in parallel, with one image and one core each.
        is_main_thread = threading.current_thread() is threading.main_thread()
        session = self._get_session(min(CPU_COUNT, MAX_THREAD_COUNT) if is_main_thread else 1)
        logits, slopes = zip(*(session.run(None, {"pixels": image[None]}) for image in pixels), strict=True)
        return np.concatenate(logits), np.concatenate(slopes)

    def _get_session(self, thread_count: int) -> onnxruntime.InferenceSession:
        with self._lock:
            if thread_count not in self._sessions:
                options = onnx_runtime.create_session_options(thread_count=thread_count)
                values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, self._weights.values()))
                options.add_external_initializers(list(self._weights), values)
                self._sessions[thread_count] = onnx_runtime.create_session(self._graph, options)
            return self._sessions[thread_count]


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    # A forked child does not inherit a session's threads, and would deadlock when it joins them at exit.
    os.register_at_fork(before=OnnxEngine.close_sessions)
