"""Compares ONNX Runtime, running generated graphs, with the Flax code that they were generated from."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import mcan_jax
from lesion_io.images import decoding, synthetic_images
from mcan_jax import bundled
from mcan_jax.data.click_encoding import encode_clicks
from mcan_jax.inference.jax_engine import JaxEngine
from mcan_jax.inference.onnx_engine import OnnxEngine
from mcan_jax.inference.postprocessing import sigmoid
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.onnx import graph_cache
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.storage.sources import read_model
from tests.helpers.random_models import MODEL_VARIANTS, create_random_model

REPOSITORY = Path(__file__).parents[2]
PREDICT_PROGRAM = """
import sys
from mcan_jax import cli
cli.main(["--mode=predict", "--input=lesion.png"])
print(sorted({"jax", "flax", "tensorflow_datasets", "orbax", "matplotlib"} & set(sys.modules)))
"""
FORK_PROGRAM = """
import os, sys, numpy, mcan_jax
model, image = mcan_jax.load(), numpy.zeros((64, 64, 3), "uint8")
expected = model.predict(image).probability
if not os.fork():
    sys.exit(int((model.predict(image).probability != expected).any()))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def generate_pixels(model):
    image, _ = synthetic_images.generate_sample(np.random.default_rng(3))
    return decoding.resize_image(image, size=model.config.data.image_size)[None]


def run_both_engines(model, click_maps=None):
    """Returns the logits from ONNX Runtime and from JAX."""
    with_clicks = click_maps is not None
    graph = graph_cache.load_graph(model, with_clicks=with_clicks)
    engines = OnnxEngine(model, graph, with_clicks=with_clicks), JaxEngine(model.to_float32(), batched=False)
    return [engine(generate_pixels(model), click_maps) for engine in engines]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "weights"), [("mcan", "bundled"), ("mcan_paper", "bundled"), (None, "bundled-large")]
)
def test_bundled_graph_matches_jax_for_any_weights(recipe, weights):
    model, rng = read_model(weights), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda leaf: np.float32(leaf * rng.uniform(0.98, 1.02, leaf.shape)), model.variables
    )
    config = mcan_jax.get_config(recipe) if recipe else model.config
    actual, expected = run_both_engines(TrainedModel.from_config(config, variables))
    assert np.ptp(expected.views) > 5
    np.testing.assert_allclose(sigmoid(actual.views), sigmoid(expected.views), atol=0.005)
    np.testing.assert_allclose(actual.slope, expected.slope, atol=1e-3)


@pytest.mark.parametrize("name", bundled.BUNDLED_MODELS)
def test_logits_do_not_depend_on_the_thread_count(name):
    model = read_model(name)
    segmenter, pixels = Segmenter(model), generate_pixels(model)
    with ThreadPoolExecutor(1) as executor:
        (single_threaded,) = executor.submit(segmenter.compute_logits, pixels).result()
    np.testing.assert_array_equal(single_threaded.views, segmenter.compute_logits(pixels)[0].views)


@pytest.mark.slow
@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_generated_graph_matches_jax(variant):
    actual, expected = run_both_engines(create_random_model(mcan_jax.get_config(*MODEL_VARIANTS[variant])))
    assert np.ptp(expected.views) > 0.1
    np.testing.assert_allclose(actual.views, expected.views, atol=0.002 * np.ptp(expected.views))
    np.testing.assert_allclose(actual.slope, expected.slope, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_click_graph_matches_jax():
    model = create_random_model(
        mcan_jax.get_config("mobile_unet", {"data.image_size": 64, "model.clicks": True})
    )
    click_maps = encode_clicks(np.float32([[0.2, 0.3], [0.7, 0.6]]), np.array([1, 0]), size=64)
    actual, expected = run_both_engines(model, click_maps=click_maps[None])
    np.testing.assert_allclose(actual.views, expected.views, atol=0.002 * np.ptp(expected.views))
    segmenter, pixels = Segmenter(model, batched=False), generate_pixels(model)
    assert np.abs(segmenter.compute_logits(pixels)[0].views[0] - actual.views[0]).max() > 0.1
    np.testing.assert_array_equal(segmenter.compute_click_logits(pixels[0], click_maps).views, actual.views[0])
    assert isinstance(segmenter._click_engine, OnnxEngine)


def test_predict_command_imports_no_training_library_and_writes_no_telemetry(tmp_path):
    synthetic_images.generate_sample(np.random.default_rng(0))[0].save(tmp_path / "lesion.png")
    (home := tmp_path / "home").mkdir()
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": str(REPOSITORY)}
    process = subprocess.run(
        [sys.executable, "-c", PREDICT_PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.stdout.splitlines()[-1] == "[]", process.stderr
    assert (tmp_path / "predictions/lesion_segmentation.png").exists()
    assert not list(home.iterdir())  # ONNX Runtime's telemetry would store a device id and events here.


def test_onnx_package_disables_telemetry_and_imports_no_library():
    program = (
        "import os, sys; del os.environ['ORT_DISABLE_TELEMETRY']; import mcan_jax.onnx; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'jax', 'onnx', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY, text=True) == "1 set()\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_forked_worker_predicts_and_exits():
    assert subprocess.call([sys.executable, "-c", FORK_PROGRAM], cwd=REPOSITORY, timeout=60) == 0


def test_server_does_not_import_jax():
    program = (
        "import sys, mcan_jax.server.app, mcan_jax.server.review.fine_tuning; sys.exit('jax' in sys.modules)"
    )
    assert subprocess.call([sys.executable, "-c", program], cwd=REPOSITORY) == 0
