"""The commands of docs/deployment.md, in the venv that .ci/run installs from requirements-inference.txt."""

import contextlib
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import requests

import mcan_jax
from lesion_io.images import synthetic_images
from mcan_jax.storage.model_file import TrainedModel, write_model_file
from mcan_jax.storage.sources import read_model
from tests.helpers.commands import read_rows
from tests.helpers.hub_server import run_hub
from tests.helpers.servers import wait_until

ROOT = Path(__file__).parents[2]
MAX_INSTALL_BYTES = 450e6
INSTALL_COMMANDS, USAGE_COMMANDS, _, (CURL_COMMAND,), HUB_COMMANDS = (
    block.splitlines()
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.DOTALL)
)
PYTHON_PROGRAM = """
import importlib.util, json, pathlib, mcan_jax
assert not any(map(importlib.util.find_spec, ["jax", "tensorflow_datasets"]))
content = pathlib.Path("lesion.jpg").read_bytes()
assert mcan_jax.BatchPredictor()({"image": [content]})["error"] == [None]
for function in (lambda: mcan_jax.train(None), lambda: mcan_jax.load("images")):
    try:
        function()
    except mcan_jax.UserError as error:
        assert "pip install -r requirements.txt" in str(error)
    else:
        raise AssertionError("No error")
print(json.dumps([
    mcan_jax.load("bundled").predict(content, box=(20, 20, 200, 150)).confidence,
    mcan_jax.load("ours.safetensors").predict(content, points=[(100, 80)]).confidence,
    mcan_jax.load("exported_96.safetensors").predict(content).confidence,
    mcan_jax.load("exported_96.safetensors").predict(content, points=[(100, 80)]).confidence,
]))
"""


def test_pins_equal_those_of_the_full_install():
    full_pins, inference_pins = (
        set(re.findall(r"^[\w.-]+==\S+", (ROOT / name).read_text(), re.MULTILINE))
        for name in ("requirements.txt", "requirements-inference.txt")
    )
    assert inference_pins and inference_pins < full_pins


def test_ci_and_dockerfile_run_the_documented_install_commands():
    for name in (".ci/run", "Dockerfile"):
        text = (ROOT / name).read_text().replace('pip" ', "pip ").replace(" --no-cache-dir", "")
        assert all(command in text for command in INSTALL_COMMANDS)


@pytest.fixture(scope="module")
def venv():
    if not os.environ.get("MCAN_TEST_INFERENCE_VENV"):
        pytest.skip("MCAN_TEST_INFERENCE_VENV is not set")
    return Path(os.environ["MCAN_TEST_INFERENCE_VENV"])


@pytest.fixture(scope="module")
def work_directory(venv, tmp_path_factory):
    """Has images, and model files with the settings that a fine-tuning run can change."""
    directory = tmp_path_factory.mktemp("deployment")
    (directory / "images").mkdir()
    image = synthetic_images.generate_sample(np.random.default_rng(1))[0].resize((256, 192))
    for name in ("lesion.jpg", "images/first.jpg", "images/second.png"):
        image.save(directory / name)
    initial = read_model("bundled-large")
    for name, size in (("ours", initial.config.data.image_size), ("size_96", 96)):
        overrides = {"model.clicks": True, "data.image_size": size, "predict.flips": False, "predict.level": 1}
        model = TrainedModel.from_config(
            mcan_jax.get_config("mobile_unet", overrides), initial.variables, initial.training
        )
        write_model_file(model, directory / f"{name}.safetensors", half=True)
    mcan_jax.export(directory / "size_96.safetensors", directory / "exported_96.safetensors")
    return directory


@pytest.fixture
def _enter_venv(venv, work_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(work_directory)
    monkeypatch.setenv("PATH", str(venv / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # Graphs that the full install generated must not help.
    for name in ("PYTHONPATH", "JAX_COMPILATION_CACHE_DIR", "JAX_PLATFORMS"):
        monkeypatch.delenv(name, raising=False)


in_venv = pytest.mark.usefixtures("_enter_venv")


def run_command(command, *, expected_code=0):
    result = subprocess.run(shlex.split(command), capture_output=True, text=True, timeout=300)
    assert result.returncode == expected_code, result.stderr
    return result


@contextlib.contextmanager
def start_server(command):
    """Runs `command` on a free port, and yields the address that it logs."""
    with subprocess.Popen([*shlex.split(command), "--port=0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            output = ""
            while not (match := re.search(r"127\.0\.0\.1:\d+", output)):
                line = process.stderr.readline()
                assert line, output
                output += line
            yield match[0]
        finally:
            process.kill()


def test_install_is_under_the_size_limit(venv):
    assert sum(path.lstat().st_blocks * 512 for path in venv.rglob("*")) < MAX_INSTALL_BYTES


@in_venv
def test_python_api_matches_the_full_install():
    actual = json.loads(run_command(shlex.join(["python", "-c", PYTHON_PROGRAM])).stdout)
    resized = mcan_jax.load("size_96.safetensors")
    expected = [
        mcan_jax.load("bundled").predict("lesion.jpg", box=(20, 20, 200, 150)),
        mcan_jax.load("ours.safetensors").predict("lesion.jpg", points=[(100, 80)]),
        resized.predict("lesion.jpg"),
        resized.predict("lesion.jpg", points=[(100, 80)]),
    ]
    assert actual == pytest.approx([result.confidence for result in expected], abs=1e-3)


@in_venv
def test_documented_prediction_and_review():
    predict_command, review_command, _ = USAGE_COMMANDS
    run_command(predict_command)
    assert len(read_rows(Path("predictions/predictions.csv"))) == 2
    with start_server(f"{review_command} --no-browser") as address:
        assert "<html" in requests.get(f"http://{address}/").text
        wait_until(lambda: not requests.get(f"http://{address}/api/state").json()["isBusy"], timeout=120)
        assert requests.get(f"http://{address}/api/state").json()["errors"] == []
        assert (
            "pip install -r requirements.txt" in requests.post(f"http://{address}/api/fine-tuning/start").text
        )


@in_venv
def test_documented_server(monkeypatch):
    monkeypatch.setenv("MCAN_TOKEN", "a-long-secret")
    with start_server(USAGE_COMMANDS[-1]) as address:
        response = json.loads(run_command(CURL_COMMAND.replace("localhost:8000", address)).stdout)
    expected = mcan_jax.load("ours.safetensors").predict("lesion.jpg")
    assert response["confidence"] == pytest.approx(expected.confidence, abs=1e-3)


@in_venv
def test_documented_sharing(tmp_path, monkeypatch):
    with run_hub() as hub:
        for name, value in hub.get_environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        for command in HUB_COMMANDS:
            run_command(command)
    _, files = hub.get_commit("OWNER/NAME", "main")
    assert files.keys() == {"README.md", "model.safetensors"} and b"Our clinic" in files["README.md"]
    assert len(read_rows(Path("from-hub/predictions.csv"))) == 2


@in_venv
@pytest.mark.parametrize(
    "arguments",
    [
        "--config=mcan",
        "--config=mcan --mode=eval --model=bundled",
        "--mode=compare --input=a --input=b",
        "--mode=export --output=model.onnx",
        "--mode=predict --input=images --model=size_96.safetensors",
    ],
)
def test_other_commands_name_the_full_install(arguments):
    (message,) = run_command(f"mcan {arguments}", expected_code=1).stderr.splitlines()
    assert message.startswith("error: ") and message.endswith("pip install -r requirements.txt")
