"""The rasterization and level contours on which the editor's shapes depend."""

import numpy as np
import pytest

from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.components import find_lesions
from mcan_jax.geometry.rasterization import MaskCanvas, encode_runs, trace_borders, trace_contours
from mcan_jax.inference.level_contours import LevelContours
from mcan_jax.inference.prompts import parse_prompt
from tests.helpers.fake_predictor import create_image
from tests.helpers.intensity_predictor import compute_iou
from tests.helpers.servers import create_predictor


@pytest.mark.parametrize("seed", range(4))
def test_runs_and_contours_round_trip(seed):
    mask = np.random.default_rng(seed).random((23, 31)) < seed / 3
    from_runs, from_contours = MaskCanvas((0, 0, 31, 23)), MaskCanvas((0, 0, 31, 23))
    from_runs.draw_runs(encode_runs(mask))
    from_contours.draw_contours(trace_contours(mask.astype(float), (0, 0, 31, 23), threshold=0.5), value=True)
    assert np.array_equal(from_runs.to_mask(), mask) and np.array_equal(from_contours.to_mask(), mask)


def test_scaled_window_samples_the_full_size_mask():
    mask = np.zeros((400, 600), bool)
    mask[100:300, 40:200] = True
    full, reduced = MaskCanvas((0, 0, 600, 400)), MaskCanvas((100, 40, 500, 360), scale=0.25)
    for canvas in (full, reduced):
        canvas.draw_runs(encode_runs(mask))
        canvas.draw_polygon([(300, 0), (590, 100), (300, 200)], value=True)
        canvas.draw_stroke([(0, 200), (400, 100)], radius=20, value=False)
    assert compute_iou(reduced.to_mask(), full.to_mask()[42:360:4, 102:500:4]) > 0.93


def test_borders_exclude_the_image_edge_and_holes():
    mask = np.zeros((60, 80), bool)
    mask[20:, :50] = True
    mask[30:40, 10:20] = False
    (border,), (hole,) = trace_borders(*find_lesions(mask))
    assert (np.isclose(border[:, 0], 50) | np.isclose(border[:, 1], 20)).all()
    assert [*hole.min(0), *hole.max(0)] == [10, 30, 20, 40]
    assert [len(lines) for lines in trace_borders(*find_lesions(np.pad(mask, 1)))] == [1, 1]


def test_stroke_covers_the_pixels_within_its_radius():
    canvas = MaskCanvas((0, 0, 200, 100))
    canvas.draw_stroke([(50.5, 50.5), (150.5, 50.5)], radius=20, value=True)
    y, x = np.mgrid[:100, :200]
    distance = np.hypot(x - x.clip(50, 150), y - 50)
    assert canvas.to_mask()[distance < 19].all() and not canvas.to_mask()[distance > 21].any()


def compute_level_mask(image, box, level_offset=0):
    height, width = shape = image.read_shape()
    prompt = parse_prompt(None, None, box, shape=shape)
    output = LevelContours(create_predictor().ensemble, image, shape=shape, prompt=prompt)
    canvas = MaskCanvas((0, 0, width, height))
    canvas.draw_contours(output.compute_contours(level_offset=level_offset), value=True)
    return canvas.to_mask()


@pytest.mark.parametrize("box", [None, (100, 60, 500, 400), (300, 60, 500, 400)])
def test_level_contours_are_nested_and_match_the_prediction(box):
    image = InputImage(create_image(size=(640, 480)))
    wide, default, tight = (compute_level_mask(image, box, offset) for offset in (-2, 0, 2))
    assert (wide >= default).all() and (default >= tight).all() and wide.sum() > default.sum() > tight.sum()
    assert compute_iou(default, create_predictor().predict(image, box=box).mask) > 0.99


def test_box_ignores_a_larger_lesion_in_its_margin():
    pixels = np.full((200, 300, 3), 220, np.uint8)
    pixels[:, :95] = pixels[90:110, 140:160] = 30
    mask = compute_level_mask(InputImage(pixels), (100, 50, 200, 150))
    assert mask[92:108, 142:158].all() and mask.sum() < 500
