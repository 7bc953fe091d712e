import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lesion_io.errors import UserError
from mcan_jax import ops
from mcan_jax.models.attention import sample_drop_path_scales
from mcan_jax.models.encoders.pidinet import build_difference_matrix
from mcan_jax.models.lcaunet import LCAUnet
from mcan_jax.models.lcaunet.decoder import FusionBlock
from mcan_jax.models.lcaunet.lcaf import LCAF
from mcan_jax.models.losses import LOSSES, compute_edge_targets
from tests.helpers.arrays import (
    assert_close,
    count_elements,
    get_param_shapes,
    make_random_params,
    sample_normal,
)

pytestmark = pytest.mark.slow

SMALL_FIELDS = {"width": 32, "edge_width": 4, "depths": (1, 1, 1, 1)}
LOSS = LOSSES["bce_dice_edges"]
UNIT_DROP_PATH_SCALES = np.ones(2, np.float32)


def test_parameter_counts():
    params = get_param_shapes(LCAUnet(), image_size=224)
    decoder, heads = params["decoder"], params["heads"]
    adapters = [params[f"adapters_{level}"] for level in range(4)]
    assert count_elements(params) == 80_580_931
    assert count_elements(params["edge_trunk"]) == 610_620
    assert count_elements(adapters) + count_elements(heads) - count_elements(heads["mask"]) == 2_131_864
    assert list(map(count_elements, params["swin"].values())) == [
        224_694 + 4_896,
        966_252,
        10_955_400,
        15_366_576,
    ]
    assert [count_elements(params[f"fusions_{level}"]) for level in range(4)] == [
        494_427,
        657_078,
        1_962_732,
        7_299_768,
    ]
    fusers = [count_elements(decoder[f"fusers_{index}"]) for index in range(5)]
    assert fusers == [29_933_568, 7_483_392, 1_870_848, 384_768, 223_488]
    assert list(map(count_elements, (decoder["full_detail"], decoder["half_detail"], heads["mask"]))) == [
        1_296,
        9_216,
        48,
    ]


# The parameters of PGMF's modulation, of the edge branch with LCAF's projection and norms, and of LCAF's rest.
MODULATION, EDGE_BRANCH, ATTENTION = 6_967_296, 610_620 + 2_131_864 + 990_240, 9_423_765


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"edge_encoder": False, "pgmf": False}, 73_613_635 - ATTENTION - EDGE_BRANCH),
        ({"edge_encoder": False}, 73_613_635 - ATTENTION - EDGE_BRANCH + MODULATION),
        ({"lcaf": False, "pgmf": False}, 73_613_635 - ATTENTION),
        ({"pgmf": False}, 73_613_635),
    ],
)
def test_ablation_parameter_counts_and_output_shapes(fields, count):
    model = LCAUnet(**fields)
    params, keys = get_param_shapes(model, image_size=224), jax.random.split(jax.random.key(0), 1)
    images = jnp.zeros((1, 224, 224, 3))
    outputs = jax.eval_shape(
        lambda params: model.apply({"params": params}, images, train=True, keys=keys), params
    )
    assert count_elements(params) == count
    assert [logits.shape for logits in outputs.values()] == [(1, 224, 224)] * (5 if model.edge_encoder else 1)


def test_check_size_rejects_size_that_windows_cannot_tile():
    with pytest.raises(UserError, match="224, 448, 672"):
        LCAUnet().check_size(256, 256)


@pytest.mark.parametrize("kind", ["central", "angular", "radial"])
def test_difference_kernels_sum_to_zero(kind):
    kernel = build_difference_matrix(kind) @ sample_normal(9)
    assert abs(kernel.sum()) < 1e-5 < np.abs(kernel).sum()


def test_edge_targets():
    masks = np.zeros((2, 6, 6), np.float32)
    masks[0, :4, 1:5] = 1  # It touches the top, and the image border is not an edge.
    expected = masks.copy()
    expected[0, :3, 2:4] = 0
    edges, weights = compute_edge_targets(masks)
    np.testing.assert_array_equal(edges, expected)
    np.testing.assert_allclose(weights, np.where(expected, 62 / 72, 1.1 * 10 / 72), rtol=1e-6)


def test_drop_path_is_per_example_and_preserves_mean():
    scales = np.asarray(sample_drop_path_scales(jax.random.split(jax.random.key(0), 4000), np.array([0, 0.25])))
    assert (scales[0] == 1).all()
    np.testing.assert_allclose(np.unique(scales[1]), [0, 4 / 3])
    assert scales[1].mean() == pytest.approx(1, abs=0.03)


def normalize(x, axes, weights=None):
    y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    return y * weights["scale"] + weights["bias"] if weights else y


def apply_dense(x, weights):
    return x @ weights["kernel"] + weights["bias"]


def test_lcaf_matches_numpy_reference():
    edge, body = sample_normal(1, 7, 14, 6), sample_normal(1, 7, 14, 64)
    params = make_random_params(LCAF(), edge, body, UNIT_DROP_PATH_SCALES)

    query = apply_dense(
        normalize(edge[0], (0, 1, 2), params["edge_norm"]) @ params["edge_projection"]["kernel"][0, 0],
        params["query"],
    )
    key, value = np.split(apply_dense(normalize(body[0], -1, params["body_norm"]), params["key_value"]), 2, -1)
    attention_output = np.zeros_like(query)
    for y, x, head in np.ndindex(7, 14, 2):
        window, channels = slice(x // 7 * 7, x // 7 * 7 + 7), slice(32 * head, 32 * head + 32)
        rows = [[13 * (y - key_y + 6) + (x % 7 - key_x + 6) for key_x in range(7)] for key_y in range(7)]
        scores = key[:, window, channels] @ query[y, x, channels] / 32**0.5
        weights = np.exp(scores + params["attention"]["position_bias"][rows, head])
        attention_output[y, x, channels] = np.tensordot(weights / weights.sum(), value[:, window, channels])
    attended = body[0] + apply_dense(attention_output, params["attention"]["output"])
    hidden = apply_dense(normalize(attended, -1, params["mlp"]["norm"]), params["mlp"]["widen"])
    expected = attended + apply_dense(
        hidden * (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2, params["mlp"]["narrow"]
    )

    assert_close(jax.jit(LCAF().apply)({"params": params}, edge, body, UNIT_DROP_PATH_SCALES)[0], expected)


def test_lcaf_uses_edge_features_only_for_queries():
    edges, body = (sample_normal(1, 7, 7, 6), sample_normal(1, 7, 7, 6, seed=1)), sample_normal(1, 7, 7, 32)
    params = make_random_params(LCAF(), edges[0], body, UNIT_DROP_PATH_SCALES)

    def fuse_each_edge_map():
        return (jax.jit(LCAF().apply)({"params": params}, edge, body, UNIT_DROP_PATH_SCALES) for edge in edges)

    assert not np.allclose(*fuse_each_edge_map(), atol=1e-3)
    params["query"]["kernel"][:] = 0
    np.testing.assert_array_equal(*fuse_each_edge_map())


def test_pgmf_matches_numpy_reference():
    deep, skip = sample_normal(1, 3, 4, 8), sample_normal(1, 6, 8, 4)
    params = make_random_params(FusionBlock(guided=True), deep, skip)

    def convolve(x, weights):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (3, 3), (0, 1))
        return np.einsum("hwiyx,yxio->hwo", windows, weights["kernel"])

    def leaky_relu(x, slope):
        return np.maximum(x, slope * x)

    def apply_residual_block(x, weights):
        y = normalize(
            convolve(leaky_relu(normalize(convolve(x, weights["first"]), (0, 1)), 0.02), weights["second"]),
            (0, 1),
        )
        return leaky_relu(
            y + (normalize(convolve(x, weights["shortcut"]), (0, 1)) if "shortcut" in weights else x), 0.02
        )

    skip_features, deep_features, upsampled = (
        apply_residual_block(skip[0], params["skip"]),
        apply_residual_block(deep[0], params["deep"]),
        np.zeros((8, 10, 4)),
    )
    for y, x in np.ndindex(3, 4):
        upsampled[2 * y : 2 * y + 4, 2 * x : 2 * x + 4] += deep_features[y, x] @ params["enlarge"]["kernel"]
    prior = normalize(upsampled[1:-1, 1:-1], (0, 1))
    gain, offset = (
        convolve(leaky_relu(convolve(prior, params[name]["first"]), 0.2), params[name]["second"])
        for name in ("gain", "offset")
    )
    expected = apply_residual_block(
        np.concatenate([skip_features * gain + 1 / (1 + np.exp(-offset)), skip_features], -1), params["merge"]
    )

    assert_close(jax.jit(FusionBlock(guided=True).apply)({"params": params}, deep, skip)[0], expected)


def test_fused_features_feed_next_stage_and_decoder():
    model, calls = LCAUnet(**SMALL_FIELDS), {}

    def record_call(method, args, kwargs, context):
        output = method(*args, **kwargs)
        if context.method_name == "__call__":
            calls[context.module.path] = (args, output)
        return output

    params = get_param_shapes(model, image_size=224)
    with nn.intercept_methods(record_call):
        jax.eval_shape(
            lambda params: model.apply({"params": params}, jnp.zeros((1, 224, 224, 3)), train=False), params
        )
    for level in range(4):
        (edge, body, _), fused = calls[(f"fusions_{level}",)]
        assert edge is calls[(f"adapters_{level}",)][1]
        assert body is calls["swin", f"stages_{level}"][1]
        assert fused is calls[("decoder",)][0][1][level]
        assert level == 3 or fused is calls["swin", f"stages_{level + 1}"][0][0]


def test_bfloat16_outputs_are_close_to_float32():
    images = sample_normal(1, 224, 224, 3)
    params = make_random_params(LCAUnet(**SMALL_FIELDS), images, train=False)
    bfloat16_outputs, float32_outputs = (
        jax.jit(LCAUnet(**SMALL_FIELDS, dtype=dtype).apply, static_argnames="train")(
            {"params": params}, images, train=False
        )
        for dtype in ("bfloat16", "float32")
    )
    assert bfloat16_outputs["mask"].dtype == np.float32
    assert (
        0
        < np.abs(bfloat16_outputs["mask"] - float32_outputs["mask"]).mean()
        < 0.1 * np.std(float32_outputs["mask"])
    )


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_bfloat16_training_multiplies_in_bfloat16_and_keeps_float32_gradients(platform):
    model, keys = LCAUnet(**SMALL_FIELDS, dtype="bfloat16"), jax.random.split(jax.random.key(0), 1)

    def compute_loss(params):
        outputs = model.apply({"params": params}, jnp.zeros((1, 224, 224, 3)), train=True, keys=keys)
        return LOSS(outputs, LOSS.compute_targets(jnp.zeros((1, 224, 224)))).sum()

    with ops.forms_for(platform):
        traced = jax.jit(jax.grad(compute_loss)).trace(get_param_shapes(model, image_size=224))
    convolutions = [line for line in traced.lower().as_text().splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) > 50
    # Only the edge trunk, which is 16 channels wide at most, and the heads compute in float32.
    in_float32 = [line for line in convolutions if not line.endswith("bf16>")]
    widths = [re.findall(r"x(\d+)xf32>", line) for line in in_float32]
    assert all("1" in channels or max(map(int, channels)) <= 16 for channels in widths)
    assert {leaf.dtype for leaf in jax.tree.leaves(traced.out_info)} == {np.dtype(np.float32)}


def test_outputs_and_loss_match_pytorch():
    torch = pytest.importorskip("torch")
    from benchmarks import lcaunet_torch, torch_losses, torch_references

    torch.manual_seed(0)
    reference, model = lcaunet_torch.LCAUnet().eval(), LCAUnet(drop_rate=0.0)
    images, masks = (
        sample_normal(1, 224, 224, 3),
        np.pad(np.ones((1, 100, 120), np.float32), ((0, 0), (0, 124), (50, 54))),
    )
    with torch.no_grad():
        for weights in reference.parameters():
            weights += 0.01 * torch.randn_like(weights)
        logits, edges = reference(torch.from_numpy(images).permute(0, 3, 1, 2))
        expected_loss = torch_losses.compute_lcaunet_loss((logits, edges), torch.from_numpy(masks)[:, None])

    params = torch_references.to_flax_params(reference, get_param_shapes(model, image_size=224))
    keys = jax.random.split(jax.random.key(0), 1)
    with ops.forms_for("cpu"):
        apply = jax.jit(model.apply, static_argnames="train")
        outputs = apply({"params": params}, images, train=True, keys=keys)
    expected = {"mask": logits} | {f"edge_{level}": edge for level, edge in enumerate(edges)}
    assert_close(outputs, {name: value.numpy()[:, 0] for name, value in expected.items()})
    assert float(LOSS(outputs, LOSS.compute_targets(masks))[0]) == pytest.approx(expected_loss.item(), rel=1e-4)
