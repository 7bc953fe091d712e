"""Prints how well a point or a box selects one of four lesions, and the CPU time of a click.

python -m benchmarks.prompts [--model=MODEL] [--large-image=FILE] DIRECTORY...

Each directory has images/ and masks/, whose sorted files correspond. Every four images are tiled as a 2×2
mosaic, and each of its lesions is selected in turn. The point is the lesion's innermost pixel, and the box is
its bounding box, with each edge moved outward by a random 5% to 25% of its width or height.
"""

import argparse
import io
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import mcan_jax
from benchmarks import inputs
from mcan_jax.evaluation.clicks import find_innermost_pixel
from mcan_jax.evaluation.metrics import compute_iou
from mcan_jax.geometry.components import compute_bounding_box
from mcan_jax.inference.predictor import Predictor

BOX_PADDING_RANGE = (0.05, 0.25)
CLICK_ROUND_COUNT = 21


def generate_mosaics(directory: Path, *, count: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each of the first `count` mosaics four times, with the mask of one of its lesions."""
    pairs = zip(*(sorted((directory / name).iterdir()) for name in ("images", "masks")), strict=True)
    groups = [group for group in itertools.batched(pairs, 4, strict=False) if len(group) == 4]
    for group in groups[:count]:
        images = [Image.open(image_path).convert("RGB") for image_path, _ in group]
        width, height = size = images[0].size
        rows = [np.hstack([image.resize(size) for image in row]) for row in (images[:2], images[2:])]
        mosaic = np.vstack(rows)
        for index, (_, mask_path) in enumerate(group):
            tile_mask = np.asarray(Image.open(mask_path).convert("L").resize(size)) > 127
            top, left = index // 2 * height, index % 2 * width
            if tile_mask.any():
                yield mosaic, np.pad(tile_mask, ((top, height - top), (left, width - left)))


def find_point(mask: np.ndarray) -> list[tuple[int, int]]:
    row, column = find_innermost_pixel(mask)
    return [(column, row)]


def sample_loose_box(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    box = np.array(compute_bounding_box(mask))
    width, height = box[2:] - box[:2]
    return box + rng.uniform(*BOX_PADDING_RANGE, 4) * (-width, -height, width, height)


def score_selection(predictor: Predictor, directory: Path, *, count: int | None) -> dict[str, list[float]]:
    """Returns the IoU of each lesion, by the kind of prompt."""
    rng = np.random.default_rng(0)
    ious: dict[str, list[float]] = {"point": [], "box": []}
    for mosaic, mask in generate_mosaics(directory, count=count):
        ious["box"].append(compute_iou(predictor.predict(mosaic, box=sample_loose_box(mask, rng)).mask, mask))
        if predictor.supports_points:
            ious["point"].append(compute_iou(predictor.predict(mosaic, points=find_point(mask)).mask, mask))
    return {kind: values for kind, values in ious.items() if values}


def time_click(predictor: Predictor, image: Image.Image | np.ndarray) -> float:
    """Returns the median CPU seconds of `predict` with one point, in the lesion that it finds unprompted."""
    points, durations = find_point(predictor.predict(image).mask), []
    for _ in range(CLICK_ROUND_COUNT):
        start = time.process_time()
        predictor.predict(image, points=points)
        durations.append(time.process_time() - start)
    return statistics.median(durations)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.prompts", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directories", nargs="*", type=Path, metavar="DIRECTORY")
    parser.add_argument("--model", default="bundled-large")
    parser.add_argument("--mosaics", type=int, help="the maximum number of mosaics per directory")
    parser.add_argument("--large-image", type=Path, help="the image to time (default: a synthetic one)")
    arguments = parser.parse_args()
    predictor = mcan_jax.load(arguments.model)
    for directory in arguments.directories:
        for kind, ious in score_selection(predictor, directory, count=arguments.mosaics).items():
            print(f"{directory}, {len(ious)} lesions, from a {kind}: mean IoU {statistics.fmean(ious):.3f}")
    if predictor.supports_points:
        source = arguments.large_image or io.BytesIO(inputs.generate_pairs(inputs.NATIVE_SIZE, count=1)[0][0])
        image = Image.open(source).convert("RGB")
        name = f"{arguments.large_image or 'A synthetic image'}, {image.width}×{image.height}"
        for kind, pixels in (("a PIL image", image), ("an array", np.array(image))):
            print(f"{name}, as {kind}: {1000 * time_click(predictor, pixels):.0f} ms of CPU time per click")


if __name__ == "__main__":
    main()
