"""The ONNX files of built-in and user-defined models. Every export is also verified against JAX."""

import collections
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import mcan_jax
from lesion_io.errors import UserError
from mcan_jax import exporting
from mcan_jax.exporting.onnx_file import export_onnx
from mcan_jax.inference.postprocessing import sigmoid
from mcan_jax.inference.predictor import Predictor
from mcan_jax.inference.segmenter import Segmenter
from tests.helpers.random_models import create_random_model

pytestmark = pytest.mark.slow


class RewriteEdgeCases(nn.Module):
    """Uses operations that resemble the rewrite rules' patterns, but must not match them."""

    @nn.compact
    def __call__(self, images, train):
        x = nn.Dense(4)(images)
        x = jnp.clip(x, x[..., :1] - 0.3, 0.5) + jnp.where(x > 0, 1, x) + x.sum((1, 2), keepdims=True) / 999
        x = jax.image.resize(x[:, ::2, 1::2], x.shape, "bilinear") + x[:, :, ::-1] + nn.softplus(x)
        return x[..., -1] - x.sum(3) / 7 + x[..., jnp.array([2, 0])].mean(3) + jnp.roll(x, 3, 1)[..., 1]


class FlaxLayers(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.gelu(nn.GroupNorm(2)(nn.Conv(4, (3, 3), kernel_dilation=2)(images)))
        x = nn.max_pool(x, (3, 2), (2, 2), "SAME") + nn.avg_pool(x, (2, 3), (2, 2), "SAME")
        tokens = nn.LayerNorm()(nn.leaky_relu(x)).reshape(x.shape[0], -1, 4)
        x = nn.silu(x + nn.MultiHeadAttention(2)(tokens).reshape(x.shape))
        x = nn.ConvTranspose(1, (3, 3), (2, 2))(x)
        return x + jax.image.resize(x[:, :8, :8], x.shape, "nearest")


class StaticBatchSize(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(1, (3, 3))(images)
        return x - x.reshape(len(x), -1).mean(1)[:, None, None, None]


class BiasedClickLayer(nn.Module):
    """All-zero click maps give another output than none."""

    clicks: bool = True

    @nn.compact
    def __call__(self, images, train, click_maps=None):
        logits = nn.Conv(1, (3, 3))(images)
        return logits if click_maps is None else logits + nn.Dense(1)(click_maps) + 1


class HostCallback(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.Dense(1)(images)
        return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def create_model(name, overrides=None):
    overrides = {"model.name": name, "data.image_size": 32, "predict.flips": False} | (overrides or {})
    return create_random_model(mcan_jax.get_config("mcan:synthetic", overrides))


def count_operators(graph):
    counts = collections.Counter(node.op_type for node in graph.node)
    subgraphs = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return sum(map(count_operators, subgraphs), counts)


@pytest.fixture
def without_jax2onnx(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcan_jax.exporting.jax2onnx_conversion", None)
    monkeypatch.delattr(exporting, "jax2onnx_conversion", raising=False)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("tests.helpers.user_models:BatchNormModel", {"predict.flips": True, "predict.level": 1.5}),
        ("tests.helpers.nnx_models:NnxModel", {}),
        ("mcan", {"model.skip_block": "tests.helpers.user_models:GateBlock"}),
        (
            "tests.helpers.user_models:BatchNormModel",
            {"preprocess.balance": "min_max", "preprocess.standardise": "imagenet"},
        ),
        (f"{__name__}:RewriteEdgeCases", {"preprocess.balance": "grey_world"}),
        (f"{__name__}:FlaxLayers", {}),
        (f"{__name__}:StaticBatchSize", {"predict.flips": True}),
    ],
)
def test_user_model_matches_predict_at_any_batch_size(name, overrides, tmp_path):
    pytest.importorskip("jax2onnx")
    model = create_model(name, overrides)
    export_onnx(model, tmp_path / "model.onnx")
    session, segmenter = onnxruntime.InferenceSession(tmp_path / "model.onnx"), Segmenter(model, batched=False)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    logits = [segmenter.compute_logits(image[None])[0].at_level(model.config.predict.level) for image in pixels]
    for count in (1, 3):
        (actual,) = session.run(["probability"], {"pixels": pixels[:count]})
        np.testing.assert_allclose(actual, sigmoid(np.array(logits[:count])), atol=1e-5)


def test_user_model_with_clicks_matches_predict(tmp_path):
    pytest.importorskip("jax2onnx")
    model = create_model(f"{__name__}:BiasedClickLayer")
    export_onnx(model, tmp_path / "model.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
    feeds = {"pixels": pixels, "points": np.float32([[(10.5, 20.5)]]) / 32}
    (actual,), _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    expected = Predictor([model]).predict(pixels[0], points=[(10, 20)]).probability
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.usefixtures("without_jax2onnx")
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("mcan", {"predict.level": -1.0}),
        ("attention_unet", {"model.width": 2}),
        *((name, {"data.image_size": 64}) for name in ("scsonet", "malunet", "ege_unet")),
    ],
)
def test_built_in_model_exports_without_jax2onnx(name, overrides, tmp_path):
    assert export_onnx(create_model(name, overrides), tmp_path / "model.onnx") < 1e-3
    counts = count_operators(onnx.load(tmp_path / "model.onnx").graph)
    if name == "attention_unet":
        assert counts["Conv"] == 31 and counts["Add"] < 30  # Batch norm is folded into the convolutions.


@pytest.mark.usefixtures("without_jax2onnx")
def test_user_model_without_jax2onnx_names_the_extra(tmp_path):
    with pytest.raises(UserError, match=r'pip install "\.\[onnx\]"'):
        export_onnx(create_model(f"{__name__}:StaticBatchSize"), tmp_path / "model.onnx")


def test_unsupported_operation_error_names_the_primitive(tmp_path):
    pytest.importorskip("jax2onnx")
    with pytest.raises(UserError, match=r"(?s)cannot be converted to ONNX.*pure_callback"):
        export_onnx(create_model(f"{__name__}:HostCallback"), tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
