"""Scores a model with ISIC's own scorer: python -m benchmarks.official_masks MODEL DIRECTORY.

The directory contains images/ and masks/. The images may be resized copies, so each predicted mask is resized
to the size of its official mask.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from isic_challenge_scoring import SegmentationScore
from isic_challenge_scoring.load_image import ImagePair
from PIL import Image

import mcan_jax
from mcan_jax.inference.predictor import Predictor


def predict_pair(predictor: Predictor, image_path: Path) -> ImagePair:
    pair = ImagePair(image_path.parents[1] / "masks" / f"{image_path.stem}_segmentation.png")
    pair.parse_image_id()
    pair.load_truth_image()
    mask = Image.fromarray(predictor.predict(image_path).mask).convert("L")
    pair.prediction_image = np.asarray(mask.resize(pair.truth_image.shape[::-1], Image.Resampling.NEAREST))
    return pair


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.official_masks", description=__doc__)
    parser.add_argument("model", help="a bundled model's name, a model file or a run directory")
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    predict = functools.partial(predict_pair, mcan_jax.load(arguments.model))
    print(SegmentationScore(map(predict, sorted((arguments.directory / "images").iterdir()))).to_string())


if __name__ == "__main__":
    main()
