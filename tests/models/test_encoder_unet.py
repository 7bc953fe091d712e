"""EncoderUNet with each encoder: parity with timm, loading of weights, dtypes, and complete runs."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

import mcan_jax
from lesion_io.errors import UserError
from lesion_io.images import synthetic_images
from mcan_jax import ops
from mcan_jax.config.fields import create_default_sections
from mcan_jax.data import batches
from mcan_jax.data.click_encoding import encode_clicks
from mcan_jax.exporting.onnx_file import export_onnx
from mcan_jax.inference.onnx_engine import OnnxEngine
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.models.encoder_unet import EncoderUNet
from mcan_jax.models.encoders import convnext, mobilenet, pretrained, resnet, swin
from mcan_jax.models.encoders.registry import ENCODERS, create_encoder
from mcan_jax.models.encoders.weight_conversion import apply_rename_rules
from mcan_jax.models.interface import get_variable_shapes
from mcan_jax.models.mobile_unet import MobileUNet
from mcan_jax.training.initialization import create_initial_variables
from tests.helpers import sources
from tests.helpers.arrays import assert_close, count_elements, make_random_variables, sample_normal
from tests.helpers.toy_main import signal_at_step

pytestmark = pytest.mark.slow

# The counts of timm's models with `features_only=True`.
PARAMETER_COUNTS = {
    "mobilenetv3_large": 2_971_952,
    "resnet18": 11_176_512,
    "resnet50": 23_508_032,
    "convnext_tiny": 27_818_592,
    "swin_tiny": 27_517_818,
}
SMALL_RUN = {"data.source": "data", "data.image_size": 32, "train.batch_size": 4, "predict.flips": False}


@pytest.fixture
def small_encoders(monkeypatch):
    """Reduces every encoder's width and depth, but keeps each kind of block."""
    for module, encoder_class, field, width in (
        (resnet, resnet.ResNet, "WIDTH", 4),
        (convnext, convnext.ConvNeXtTiny, "WIDTH", 8),
        (swin, swin.SwinTiny, "TINY_WIDTH", 32),
    ):
        monkeypatch.setattr(module, field, width)
        monkeypatch.setattr(encoder_class, "stem_width", width)
    for owner, field in ((resnet.ResNet18, "depths"), (resnet.ResNet50, "depths"), (convnext, "DEPTHS")):
        monkeypatch.setattr(owner, field, (1, 1, 1, 1))
    monkeypatch.setattr(swin, "TINY_DEPTHS", (2, 1, 0, 0))
    stages = [[mobilenet.BlockConfig(3, 16, 16, stage[0].stride)] for stage in mobilenet.STAGES]
    monkeypatch.setattr(mobilenet, "STAGES", stages)


def get_encoder_shapes(name):
    return jax.eval_shape(lambda: create_encoder(name).init(jax.random.key(0), np.zeros((1, 32, 32, 3)), False))


@pytest.mark.parametrize("name", ENCODERS)
def test_parameter_count_matches_timm(name):
    assert count_elements(get_encoder_shapes(name)["params"]) == PARAMETER_COUNTS[name]


@pytest.mark.hub
@pytest.mark.parametrize("name", ENCODERS)
def test_pretrained_features_match_timm(name):
    torch = pytest.importorskip("torch")
    from benchmarks.encoder_unet_torch import TimmEncoder

    images = sample_normal(1, 128, 160, 3)  # Swin pads its windows at every stage.
    with torch.no_grad():
        reference = TimmEncoder(name, hub_name=ENCODERS[name].hub_name).eval()
        expected = [x.movedim(1, -1).numpy() for x in reference(torch.from_numpy(images).movedim(-1, 1))]
    shapes = {collection: {"encoder": each} for collection, each in get_encoder_shapes(name).items()}
    loaded = pretrained.load_encoders(shapes, {"encoder": "imagenet"}, encoder_name=name)
    variables = {collection: modules["encoder"] for collection, modules in loaded.items()}
    for platform in ("cpu", "cuda"):
        with ops.forms_for(platform):
            actual = jax.jit(create_encoder(name).apply, static_argnums=2)(variables, images, False)
        assert_close(actual, expected, 1e-4)


@pytest.mark.usefixtures("small_encoders")
def test_mobile_unet_has_the_variables_of_encoder_unet_with_mobilenet():
    models = MobileUNet(clicks=True), EncoderUNet(encoder="mobilenetv3_large", clicks=True)
    first, second = (get_variable_shapes(model, image_size=32) for model in models)
    assert first == second


@pytest.mark.usefixtures("small_encoders")
@pytest.mark.parametrize("name", ENCODERS)
def test_model_encoder_alone_selects_a_pinned_checkpoint(name, monkeypatch):
    revisions = []

    def fail_download(hub_name, file_name, *, revision):
        revisions.append(revision)
        raise OSError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.setattr(
        "mcan_jax.training.initialization.init_variables", lambda *_, **__: {"params": {"encoder": {}}}
    )
    with pytest.raises(UserError, match=rf"Cannot download timm/{name}.* set pretrained\.encoder to"):
        create_initial_variables(mcan_jax.get_config("encoder_unet", {"model.encoder": name}), None)
    assert re.fullmatch("[0-9a-f]{40}", *revisions)


@pytest.mark.usefixtures("small_encoders", "in_process")
def test_documented_user_model_starts_from_pretrained_weights(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-network.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Pyramid" in block)
    Path("pyramid_nets.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())
    expected = make_random_variables(create_encoder("convnext_tiny"), sample_normal(1, 32, 32, 3), False)
    tensors = {
        apply_rename_rules(path, convnext.FLAX_TO_TIMM): np.ascontiguousarray(
            np.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array
        )
        for path, array in traverse_util.flatten_dict(expected["params"], sep=".").items()
    }
    safetensors.numpy.save_file(tensors, "checkpoint.safetensors")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "checkpoint.safetensors")

    sources.write_split_source(Path("data"), train=4, val=1, test=1)
    fields = {"model.name": "pyramid_nets:Pyramid", "model.encoder": "convnext_tiny", "train.epochs": 1}
    config = mcan_jax.get_config("encoder_unet:folder", SMALL_RUN | fields)
    assert config.train.rate_factors.encoder < 1
    trained = mcan_jax.train(config, workdir="run").load_best_model()
    assert_close(trained.variables["params"]["encoder"], expected["params"], 1e-3, floor=1)


def test_model_without_encoder_field_gets_no_pretrained_weights(caplog):
    config = mcan_jax.get_config("encoder_unet", {"model.name": "unet"})
    assert not config.pretrained and not config.train.rate_factors
    assert "unet has no field `encoder`" in caplog.text


@pytest.mark.usefixtures("small_encoders")
@pytest.mark.parametrize("name", ENCODERS)
def test_bfloat16_approximates_float32_with_float32_gradients(name):
    images, click_maps = sample_normal(2, 64, 64, 3), sample_normal(2, 64, 64, 4)
    models = [EncoderUNet(encoder=name, clicks=True, dtype=dtype) for dtype in ("float32", "bfloat16")]
    variables = make_random_variables(models[0], images, True, click_maps=click_maps)

    def compute_logits(variables, model):
        return model.apply(variables, images, True, click_maps=click_maps, mutable="batch_stats")[0]["mask"]

    with ops.forms_for("cpu"):
        expected, actual = (jax.jit(compute_logits, static_argnums=1)(variables, model) for model in models)
        traced = jax.make_jaxpr(jax.grad(lambda each: compute_logits(each, models[1]).sum()))(variables)
    assert actual.dtype == np.float32 and not np.array_equal(actual, expected)
    assert_close(actual, expected, 0.05)
    assert {gradient.dtype.name for gradient in traced.out_avals} == {"float32"}
    product_dtypes = re.findall(r":(\w+)\[[\d,]+\] = (?:dot_general|conv_general_dilated)", str(traced))
    assert product_dtypes.count("bf16") > 2 * product_dtypes.count("f32")


@pytest.mark.usefixtures("small_encoders", "in_process")
@pytest.mark.parametrize("name", ENCODERS)
def test_trains_with_clicks_resumes_exactly_predicts_and_exports(name, monkeypatch):
    sources.write_split_source(Path("data"), train=8, val=1, test=1)
    fields = {"model.encoder": name, "pretrained.encoder": "", "model.clicks": True, "train.epochs": 1}
    config = mcan_jax.get_config("encoder_unet:folder", SMALL_RUN | fields)
    with config.unlocked():  # The default augmentations are off, and compile sooner.
        config.augment = create_default_sections("encoder_unet").augment
    expected = mcan_jax.train(config, workdir="reference").load_best_model()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "iterate_training_batches", signal_at_step(0))
        mcan_jax.train(config, workdir="resumed")
    trained = mcan_jax.train(config, workdir="resumed").load_best_model()
    assert_close(trained.variables, expected.variables, 0)
    assert all(np.any(kernel) for kernel in jax.tree.leaves(trained.variables["params"]["prompt"]))

    pixels = np.asarray(synthetic_images.generate_sample(np.random.default_rng(0))[0].resize((32, 32)))
    click_maps = encode_clicks(np.float32([[0.5, 0.5]]), np.array([1]), size=32)
    segmenter = Segmenter(trained, batched=False)
    (plain,), clicked = (
        segmenter.compute_logits(pixels[None]),
        segmenter.compute_click_logits(pixels, click_maps),
    )
    assert isinstance(segmenter._engine, OnnxEngine) and isinstance(segmenter._click_engine, OnnxEngine)
    assert np.abs(clicked.views - plain.views).max() > 1e-4
    assert export_onnx(trained, Path("model.onnx")) < 1e-4
