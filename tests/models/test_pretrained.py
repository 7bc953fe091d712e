import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

from lesion_io.errors import UserError
from mcan_jax.models.encoders import pidinet, pretrained, swin
from mcan_jax.models.encoders.pidinet import EdgeTrunk
from mcan_jax.models.encoders.swin import Swin
from mcan_jax.models.lcaunet import LCAUnet
from tests.helpers.arrays import assert_close, get_param_shapes, sample_normal

pytestmark = pytest.mark.slow

TRANSFORMERS_NAME = "microsoft/swin-tiny-patch4-window7-224"


@pytest.fixture(scope="module")
def shapes():
    return get_param_shapes(LCAUnet(), image_size=224)


@pytest.mark.hub
def test_swin_matches_transformers_for_both_checkpoint_formats(shapes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    params = swin.load_weights(swin.HUB_NAME, shapes["swin"])
    assert_close(swin.load_weights(TRANSFORMERS_NAME, shapes["swin"]), params, 0)

    x = sample_normal(1, 224, 224, 3)
    with torch.no_grad():
        expected = transformers.SwinModel.from_pretrained(TRANSFORMERS_NAME).eval()(
            torch.from_numpy(x).permute(0, 3, 1, 2),
            output_hidden_states=True,
            output_hidden_states_before_downsampling=True,
        )
    stage = jax.jit(Swin().apply, static_argnames="level")
    for level, depth in enumerate(LCAUnet.depths):
        x = stage({"params": params}, x, np.ones((depth, 2), np.float32), level=level)
        assert_close(x, expected.reshaped_hidden_states[level + 1].permute(0, 2, 3, 1).numpy())


def test_edge_trunk_matches_pidinet(assets, shapes):
    pytest.importorskip("torch")
    params = pidinet.load_weights(str(assets / "weights/table5_pidinet.pth"), shapes["edge_trunk"])
    reference = np.load(assets / "reference/pidinet_trunk_outputs.npz")
    outputs = jax.jit(EdgeTrunk().apply)({"params": params}, reference["image"])
    assert_close(outputs, [reference[name] for name in ("p1", "p2", "p3", "p4")])


TEMPLATE = {"stages_0": {"entry": {"kernel": np.zeros((4, 4, 3, 8)), "bias": np.zeros(8)}}}
TENSORS = {
    "patch_embed.proj.weight": sample_normal(8, 3, 4, 4),
    "patch_embed.proj.bias": sample_normal(8),
    "head.fc.bias": sample_normal(2),
}


def save_and_load_checkpoint(tensors, directory):
    safetensors.numpy.save_file(tensors, directory / "swin.safetensors")
    return swin.load_weights(str(directory / "swin.safetensors"), TEMPLATE)


def test_safetensors_file_loads_without_pytorch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    kernel = save_and_load_checkpoint(TENSORS, tmp_path)["stages_0"]["entry"]["kernel"]
    assert kernel[1, 2, 0, 5] == TENSORS["patch_embed.proj.weight"][5, 0, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch_embed.proj.bias": None}, "patch_embed.proj.bias is missing"),
        ({"patch_embed.proj.bias": sample_normal(9)}, r"patch_embed.proj.bias has shape \(9,\)"),
        ({"layers.4.extra": sample_normal(1)}, "layers.4.extra is unused"),
    ],
)
def test_missing_misshapen_or_unused_tensor_is_rejected(change, message, tmp_path):
    with pytest.raises(UserError, match=message):
        save_and_load_checkpoint(
            {name: tensor for name, tensor in (TENSORS | change).items() if tensor is not None}, tmp_path
        )


def test_pidinet_checkpoint_cannot_execute_code(tmp_path):
    torch = pytest.importorskip("torch")

    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(UserError, match="not a PiDiNet checkpoint"):
        pidinet.load_weights(str(tmp_path / "bad.pth"), {})
    assert not (tmp_path / "ran").exists()


def test_errors_name_missing_file_module_or_package(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="neither a file nor a hub name"):
        swin.load_weights("weights/swin.safetensors", TEMPLATE)
    with pytest.raises(UserError, match="has no edge_trunk"):
        pretrained.load_encoders({"params": {}}, {"pidinet": "table5_pidinet.pth"})
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "pidinet.pth").touch()
    with pytest.raises(UserError, match=r"\[torch\]"):
        pidinet.load_weights(str(tmp_path / "pidinet.pth"), {})


def test_checkpoint_replaces_only_encoder_params_and_batch_stats(tmp_path):
    tensors = {"bn1.weight": sample_normal(4), "bn1.running_var": sample_normal(4, seed=1)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    variables = {
        "params": {"encoder": {"stem": {"scale": np.zeros(4)}}, "decoder": {"bias": sample_normal(2)}},
        "batch_stats": {"encoder": {"stem": {"var": np.zeros(4)}}},
    }
    expected = {
        "params": {"encoder": {"stem": {"scale": sample_normal(4)}}, "decoder": {"bias": sample_normal(2)}},
        "batch_stats": {"encoder": {"stem": {"var": sample_normal(4, seed=1)}}},
    }
    assert_close(pretrained.load_encoders(variables, {"mobilenet": str(tmp_path)}), expected, 0)
    assert not variables["batch_stats"]["encoder"]["stem"]["var"].any()


def test_only_default_hub_name_is_pinned(tmp_path, monkeypatch):
    revisions = []

    def download(name, file_name, *, revision):
        revisions.append(revision)
        return tmp_path / "swin.safetensors"

    save_and_load_checkpoint(TENSORS, tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for name in (swin.HUB_NAME, TRANSFORMERS_NAME):
        swin.load_weights(name, TEMPLATE)
    assert revisions == [swin.HUB_REVISION, None]
