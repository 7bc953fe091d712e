"""The exported graph's TTA, prompts and confidence, compared with `predict`."""

import functools
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from scipy import ndimage

import mcan_jax
from lesion_io.images import synthetic_images
from mcan_jax.exporting import graph_tracing
from mcan_jax.exporting.component_nodes import label_components
from mcan_jax.exporting.prediction_graph import build_prediction_graph
from mcan_jax.inference.prompted_segmentation import Viewport
from mcan_jax.onnx import writer

# docs/export.md states these.
CONFIDENCE_TOLERANCE, PROBABILITY_TOLERANCE = 0.01, 0.001
SETTINGS = {
    "tta": {"predict.flips": True, "predict.one_lesion": True, "predict.level": 0.7},
    "plain": {"predict.flips": False, "predict.one_lesion": False, "predict.threshold": 0.4},
}
PROMPTS = [
    {"points": [(330, 240)]},
    {"points": [(60, 45)]},  # The small lesion, on which prediction zooms in.
    {"points": [(330, 240), (60, 45), (600, 450)]},
    {"points": [(330, 240)], "point_labels": [0]},
    {"points": [(300, 220), (335, 245)], "point_labels": [1, 0]},
    {"box": (20, 10, 120, 90)},
    {"box": (150, 80, 570, 380), "points": [(500, 300)], "point_labels": [0]},
    {"box": (180, 120, 450, 330), "points": [(440, 250), (5, 470)], "point_labels": [1, 0]},
]


def create_image(seed, *, has_second_lesion=False):
    image = synthetic_images.generate_sample(np.random.default_rng(seed))[0].resize((640, 480))
    if has_second_lesion:
        image.paste(image.resize((130, 100)))
    return image


@functools.cache
def load_model_and_session(name, settings):
    model = mcan_jax.load(name, overrides=SETTINGS[settings])
    graph = build_prediction_graph(model.ensemble.models[0])
    return model, onnxruntime.InferenceSession(graph.SerializeToString())


def test_components_equal_scipy_labels():
    size, rng = 24, np.random.default_rng(0)
    with graph_tracing.trace_graph() as nodes:
        components = label_components(graph_tracing.Value("mask"), size=size)
        graph_tracing.add_output("labels", components.get_labels(np.arange(size * size).reshape(size, size)))
        graph_tracing.add_output("areas", components.areas)
    inputs = [onnx.helper.make_tensor_value_info("mask", onnx.TensorProto.BOOL, [size, size])]
    outputs = list(map(onnx.helper.make_empty_tensor_value_info, ("labels", "areas")))
    model = writer.set_opset(onnx.helper.make_model(onnx.helper.make_graph(nodes, "test", inputs, outputs)))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for density in np.linspace(0, 1, 101):
        mask = rng.random((size, size)) < density
        (labels, areas), (expected, _) = session.run(None, {"mask": mask}), ndimage.label(mask)
        np.testing.assert_array_equal(np.searchsorted(np.union1d(labels, 0), labels), expected)
        np.testing.assert_array_equal(areas[areas > 0], np.bincount(expected.ravel())[1:])


@pytest.mark.parametrize(
    ("name", "settings"), [("bundled-large", "tta"), ("bundled-large", "plain"), ("bundled", "tta")]
)
def test_confidence_without_prompt_matches_predict(name, settings):
    model, session = load_model_and_session(name, settings)
    (size,), rng = model.ensemble.image_sizes, np.random.default_rng(0)
    images = [create_image(seed, has_second_lesion=seed > 1) for seed in range(4)]
    images += [
        Image.new("RGB", (9, 9), "tan"),
        Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)),
    ]
    pixels = np.stack([image.resize((size, size), Image.Resampling.BILINEAR) for image in images])
    _, confidence = session.run(None, {"pixels": pixels})
    expected = [model.predict(image).confidence for image in pixels]
    assert max(expected) > 0.3 and expected[-2:] == [0, 0]
    np.testing.assert_allclose(confidence, expected, atol=CONFIDENCE_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "settings", "prompt"),
    [
        *itertools.product(["bundled-large"], SETTINGS, PROMPTS),
        ("bundled", "tta", {"box": (150, 80, 570, 380)}),
    ],
    ids=str,
)
def test_prompt_matches_predict_in_its_viewport(name, settings, prompt):
    model, session = load_model_and_session(name, settings)
    expected = model.predict(create_image(1, has_second_lesion=True), **prompt)
    viewport = Viewport(model.ensemble, expected.image, expected.viewport, shape=expected.mask.shape)
    (pixels,), feeds = viewport.pixels_by_size.values(), {}
    if "points" in prompt:
        feeds["points"] = np.float32([viewport.normalize_points(np.array(prompt["points"]))])
    if "point_labels" in prompt:
        feeds["point_labels"] = np.int64([prompt["point_labels"]])
    if "box" in prompt:
        corners = viewport.normalize_points(np.reshape(prompt["box"], (2, 2)) - 0.5)
        feeds["box"] = np.float32(corners.reshape(1, 4))
    (probability,), (confidence,) = session.run(None, {"pixels": pixels[None], **feeds})
    assert np.mean(np.abs(probability - expected.low_res_probability)) < PROBABILITY_TOLERANCE
    assert confidence == pytest.approx(expected.confidence, abs=CONFIDENCE_TOLERANCE)


def test_each_image_of_a_batch_has_its_own_padded_prompt():
    model, session = load_model_and_session("bundled-large", "plain")
    (size,) = model.ensemble.image_sizes
    pixels = np.stack([create_image(seed).resize((size, size)) for seed in range(2)])
    points = np.float32([[(0.1, 0.2), (0.5, 0.5)], [(0.3, 0.3), (0.6, 0.6)]])
    feeds = {"pixels": pixels, "points": points, "point_labels": np.int64([[1, -1], [-1, -1]])}
    prompted, unprompted = session.run(None, feeds)[0]
    np.testing.assert_array_equal(
        prompted, session.run(None, {"pixels": pixels[:1], "points": points[:1, :1]})[0][0]
    )
    np.testing.assert_array_equal(unprompted, session.run(None, {"pixels": pixels[1:]})[0][0])
    with pytest.raises(Exception, match="Expand"):
        session.run(None, {"pixels": pixels, "points": points[[0, 1, 1]]})


def test_model_without_clicks_takes_only_a_box():
    _, session = load_model_and_session("bundled", "tta")
    assert [value.name for value in session.get_inputs()] == ["pixels"]
    assert [value.name for value in session.get_overridable_initializers()] == ["box"]
