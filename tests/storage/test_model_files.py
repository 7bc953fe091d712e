"""The safetensors file."""

from pathlib import Path

import pytest

import mcan_jax
from lesion_io.errors import UserError
from mcan_jax import cli
from mcan_jax.bundled import BUNDLED_MODELS
from mcan_jax.config.fields import base_config
from mcan_jax.storage.sources import open_model
from mcan_jax.training import initialization
from tests.helpers.arrays import assert_close, count_elements
from tests.helpers.commands import get_exit_message

pytestmark = pytest.mark.usefixtures("in_process")
BUNDLED_FILE = BUNDLED_MODELS["bundled"]


@pytest.mark.parametrize(
    ("name", "recipe", "overrides", "parameters"),
    [
        ("bundled-large", "mobile_unet_clicks", {}, 3_173_314),
        (
            "bundled",
            "mcan_distilled",
            {"augment.recolor_probability": 0.2, "augment.empty_probability": 0.015},
            132_689,
        ),
    ],
)
def test_bundled_model_is_small_and_matches_its_recipe(name, recipe, overrides, parameters):
    model, config = open_model(name), mcan_jax.get_config(f"{recipe}:isic2017", overrides)
    assert BUNDLED_MODELS[name].stat().st_size < 1e7 and count_elements(model.variables["params"]) == parameters
    assert model.training[-1]["data"]["splits"]["train"] == "2928 images"
    defaults = base_config(config.model.name, "isic2017").augment.to_dict()  # For unrecorded defaults.
    assert defaults | model.training[-1]["augment"] == config.augment.to_dict()
    initialization.check_initial_model(config, model)


def test_half_precision_export_halves_size_within_tolerance():
    cli.main(["--mode=export", "--model=bundled", "--half", "--output=half.safetensors"])
    assert BUNDLED_FILE.stat().st_size - Path("half.safetensors").stat().st_size > 1.9 * 132_689
    assert_close(open_model("half.safetensors").variables, open_model("bundled").variables, 1e-3)


def test_export_round_trips_and_does_not_overwrite():
    cli.main(["--mode=export", "--output=new/copy.safetensors"])
    copy, original = open_model("new/copy.safetensors"), open_model("bundled-large")
    assert copy.get_metadata() == original.get_metadata()
    assert_close(copy.variables, original.variables, 0)
    assert "already exists" in get_exit_message("--mode=export", "--output=new/copy.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-100], "corrupt"),
        (lambda content: content[:-4] + bytes(4), "corrupt"),
        (lambda content: b"", "corrupt"),
        (lambda content: content.replace(rb"format_version\": 2", rb"format_version\": 9"), "newer release"),
    ],
)
def test_corrupt_or_newer_file_raises_user_error(corrupt, message):
    Path("model.safetensors").write_bytes(corrupt(BUNDLED_FILE.read_bytes()))
    with pytest.raises(UserError, match=message):
        mcan_jax.load("model.safetensors")
