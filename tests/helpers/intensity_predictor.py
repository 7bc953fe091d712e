"""A predictor whose logits are a function of pixel intensity, and synthetic images of dark discs for it."""

import types
from unittest import mock

import numpy as np
from ml_collections import ConfigDict

from mcan_jax.inference import ensemble
from mcan_jax.inference.predictor import Predictor
from mcan_jax.inference.tta import Logits


class IntensitySegmenter:
    """Dark pixels are lesion. It accepts click maps, but ignores them."""

    image_size = 64

    def __init__(self, model, *, batched):
        self.predict_config = model.config.predict

    def compute_logits(self, pixels):
        logits = (128 - pixels.mean(-1, dtype=np.float32)) / 10
        return [Logits(logits, np.ones_like(logits[0]))]

    def compute_click_logits(self, pixels, click_maps):
        return self.compute_logits(pixels[None])[0]


def create_intensity_predictor(*, one_lesion=True, clicks=True):
    predict_config = {
        "threshold": 0.5,
        "review_below": 0.1,
        "one_lesion": one_lesion,
        "level": 0.0,
        "flips": True,
    }
    config = ConfigDict({"model": {"name": "intensity", "clicks": clicks}, "predict": predict_config})
    with mock.patch.object(ensemble, "Segmenter", IntensitySegmenter):
        return Predictor([types.SimpleNamespace(config=config, compute_checksum=lambda: "intensity")])


def make_discs(shape, *circles):
    """Returns an image with a dark disc for each (x, y, radius), and the mask of each disc."""
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    masks = [np.hypot(rows - y, columns - x) < radius for x, y, radius in circles]
    return np.where(np.any(masks, 0), 30, 226).astype(np.uint8), masks


def compute_iou(first, second):
    first, second = np.asarray(first) > 0, np.asarray(second) > 0
    return (first & second).sum() / (first | second).sum()
