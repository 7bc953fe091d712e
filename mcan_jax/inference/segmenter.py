"""Computes one model's logits for resized images, with the engine that is fastest for it."""

import threading
from typing import Protocol

import numpy as np

from mcan_jax.inference.onnx_engine import OnnxEngine
from mcan_jax.inference.tta import Logits
from mcan_jax.onnx import graph_cache
from mcan_jax.runtime import settings
from mcan_jax.storage.model_file import TrainedModel

# For these, a CPU finishes one image in less time than an accelerator takes to initialize.
LIGHTWEIGHT_MODELS = ("mcan", "scsonet", "malunet", "ege_unet", "mobile_unet")


class Engine(Protocol):
    batch_size: int

    def __call__(self, pixels: np.ndarray, click_maps: np.ndarray | None = None) -> Logits:
        """Returns the logits of up to `batch_size` images. With `click_maps`, there is no TTA."""


class Segmenter:
    """A trained model with its engine. It is thread-safe.

    Built-in models run in ONNX Runtime, which needs no compilation. JAX runs user-defined models, and the
    workloads that are faster on an accelerator.
    """

    def __init__(self, trained: TrainedModel, *, batched: bool = True) -> None:
        self.image_size, self.predict_config = trained.config.data.image_size, trained.config.predict
        self._trained, self._engine = trained, _create_engine(trained, batched=batched)
        self.batch_size = self._engine.batch_size
        self._click_engine: Engine | None = None  # Created on first use.
        self._click_engine_lock = threading.Lock()

    def compute_logits(self, pixels: np.ndarray) -> list[Logits]:
        """Returns the logits of each of up to `batch_size` images, given as uint8 [count, size, size, 3]."""
        return list(map(Logits, *self._engine(pixels), strict=True))

    def compute_click_logits(self, pixels: np.ndarray, click_maps: np.ndarray) -> Logits:
        """Returns the logits of one image, uint8 [size, size, 3], and its click maps, without TTA."""
        with self._click_engine_lock:
            if not self._click_engine:
                self._click_engine = _create_engine(self._trained, batched=False, with_clicks=True)
        views, slopes = self._click_engine(pixels[None], click_maps[None])
        return Logits(views[0], slopes[0])


def _create_engine(trained: TrainedModel, *, batched: bool, with_clicks: bool = False) -> Engine:
    prefers_accelerator = batched or trained.config.model.name not in LIGHTWEIGHT_MODELS
    uses_accelerator = prefers_accelerator and _has_accelerator()
    if not uses_accelerator and (graph := graph_cache.load_graph(trained, with_clicks=with_clicks)):
        return OnnxEngine(trained, graph, with_clicks=with_clicks)
    from mcan_jax.inference.jax_engine import JaxEngine  # Importing JAX takes longer than a prediction.

    return JaxEngine(trained, batched=batched)


def _has_accelerator() -> bool:
    if settings.is_cpu_only():
        return False
    from mcan_jax.runtime import devices

    return not devices.is_cpu()
