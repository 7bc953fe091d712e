"""A predictor without a model, which segments what is dark, and small images for it."""

from pathlib import Path

import numpy as np
from PIL import Image

from mcan_jax.api.prediction import SavablePredictor
from mcan_jax.inference.ensemble import Segmentation
from tests.helpers.commands import read_rows


class DarknessEnsemble:
    image_sizes = frozenset([64])

    def __init__(self, threshold):
        self.threshold, self.checksum, self.calls = threshold, f"darkness {threshold}", []

    def __call__(self, pixels_by_size):
        self.calls.append(None)
        return Segmentation(1 - pixels_by_size[64].mean(-1, dtype=np.float32) / 255, 0.875, False)


class FakePredictor(SavablePredictor):
    def __init__(self, threshold=0.5):
        self._models, self.ensemble = threshold, DarknessEnsemble(threshold)


def create_image(seed=0, size=(96, 72)):
    """Returns a dark spot with a soft edge, whose position and width depend on `seed`."""
    x, y, width = np.random.default_rng(seed).uniform((0.35, 0.35, 0.12), (0.65, 0.65, 0.25))
    rows, columns = np.ogrid[0 : 1 : size[1] * 1j, 0 : 1 : size[0] * 1j]
    gray = 220 * (1 - np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / width**2))
    return Image.fromarray(gray.astype(np.uint8)).convert("RGB")


def save_image(path, seed=0, size=(96, 72), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    create_image(seed, size).save(path, **options)
    return Path(path)


def read_verified_rows(directory):
    """Returns the rows of predictions.csv by mask name, after checking that each agrees with its mask."""
    path = Path(directory, "predictions.csv")
    rows = read_rows(path) if path.exists() else []
    for row in rows:
        mask = Image.open(Path(directory, row["mask"])).convert("L")
        assert (int(row["width"]), int(row["height"])) == mask.size
        assert int(row["area"]) == np.count_nonzero(mask)
    rows_by_mask = {row["mask"]: row for row in rows}
    assert len(rows_by_mask) == len(rows)
    return rows_by_mask
