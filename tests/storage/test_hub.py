"""hf://OWNER/NAME[@REVISION], against a local stand-in for the hub."""

import dataclasses
import sys

import pytest
from huggingface_hub import constants

import mcan_jax
from lesion_io.errors import UserError
from mcan_jax.bundled import BUNDLED_MODELS
from mcan_jax.storage.model_file import write_model_file
from mcan_jax.storage.sources import open_model, read_model
from mcan_jax.storage.trust import TrustPolicy
from tests.helpers.hub_server import run_hub

MODEL_CONTENT = BUNDLED_MODELS["bundled"].read_bytes()


@pytest.fixture(scope="module")
def running_hub():
    with run_hub() as hub:
        yield hub


@pytest.fixture(autouse=True)
def hub(running_hub, tmp_path, monkeypatch):
    """The client reads its environment variables on import, so this patches its constants."""
    values = {
        "ENDPOINT": running_hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": running_hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        **{f"HF_HUB_DISABLE_{name}": True for name in ("TELEMETRY", "IMPLICIT_TOKEN", "XET")},
    }
    for name, value in values.items():
        monkeypatch.setattr(constants, name, value)
    running_hub.revisions.clear()
    running_hub.downloaded_paths.clear()
    return running_hub


def test_revision_selects_the_file(hub, tmp_path):
    commit_hash = hub.add_commit("clinic/lesions", {"model.safetensors": MODEL_CONTENT}, tag="v1.0")
    tighter = mcan_jax.export("bundled", tmp_path / "tighter.safetensors", overrides={"predict.level": 4})
    hub.add_commit("clinic/lesions", {"model.safetensors": tighter.read_bytes(), "other.safetensors": b"x"})
    assert read_model("hf://clinic/lesions").config.predict.level == 4
    for revision in ("v1.0", commit_hash):
        assert mcan_jax.load(f"hf://clinic/lesions@{revision}").ensemble.checksum == (
            mcan_jax.load("bundled").ensemble.checksum
        )


def test_only_file_has_any_name_and_is_cached_for_offline_use(hub, monkeypatch):
    hub.add_commit("clinic/lesions", {"ours.safetensors": MODEL_CONTENT, "old/ours.safetensors": b"x"})
    checksum = read_model("hf://clinic/lesions").compute_checksum()
    assert set(hub.downloaded_paths) == {"ours.safetensors"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_model("hf://clinic/lesions").compute_checksum() == checksum
    with pytest.raises(UserError, match=r"Cannot download hf://clinic/other .*HF_HUB_OFFLINE"):
        read_model("hf://clinic/other")


@pytest.mark.parametrize(
    ("source", "filenames", "message"),
    [
        ("hf://lesions", [], "Write hf://OWNER/NAME"),
        ("hf://clinic/lesions@", [], "Write hf://OWNER/NAME"),
        ("hf://clinic/missing", [], "does not exist, or is private"),
        ("hf://clinic/lesions@v9", [], "has no revision 'v9'"),
        ("hf://clinic/lesions", ["model.onnx"], "but has none"),
        ("hf://clinic/lesions", ["a.safetensors", "b.safetensors"], "but has a.safetensors, b.safetensors"),
        ("hf://clinic/lesions", ["model.safetensors"], "is not an mcan-jax model"),
    ],
)
def test_error_names_the_cause(source, filenames, message, hub):
    hub.add_commit("clinic/lesions", {name: name.encode() for name in filenames})
    with pytest.raises(UserError, match=message):
        mcan_jax.load(source)


def test_referenced_code_needs_trust_and_is_never_downloaded(hub, tmp_path, monkeypatch):
    model = read_model("bundled").to_float32()
    model.config.model.name = reference = "hub_test_network:Network"
    write_model_file(dataclasses.replace(model, code={}), path := tmp_path / "model.safetensors")
    hub.add_commit("clinic/lesions", {path.name: path.read_bytes(), "hub_test_network.py": b"pass"})
    (tmp_path / "hub_test_network.py").write_text("Network = None")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=f"hf://clinic/lesions references {reference}.*--trust-model-code"):
        mcan_jax.load("hf://clinic/lesions")
    assert "hub_test_network" not in sys.modules and set(hub.downloaded_paths) == {"model.safetensors"}
    assert open_model("hf://clinic/lesions", TrustPolicy(trust_all=True)).config.model.name == reference


def test_initial_model_and_teacher_keep_their_hub_names():
    config = mcan_jax.get_config("mcan", {"train.init_from": "hf://a/b@v1", "train.teacher": "hf://a/c"})
    assert (config.train.init_from, config.train.teacher) == ("hf://a/b@v1", "hf://a/c")
