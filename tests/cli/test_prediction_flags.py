from pathlib import Path

import pytest
from PIL import Image

from mcan_jax import cli
from mcan_jax.api import batch
from mcan_jax.cli.arguments import parse_arguments
from tests.helpers.commands import get_exit_message
from tests.helpers.fake_predictor import save_image

pytestmark = pytest.mark.usefixtures("in_process")


def test_crop_flags_imply_crops():
    save_image("a.jpg")
    cli.main(["--mode=predict", "--input=a.jpg", "--crop-size=24", "--crop-format=jpeg", "--crop-margin=0"])
    with Image.open("predictions/a_crop.jpg") as crop:
        assert (crop.format, crop.size) == ("JPEG", (24, 24))


def test_only_batch_keeps_addresses_as_strings():
    flags = ["--input=file:///images", "--output=file:///results"]
    options, _ = parse_arguments(["--mode=batch", *flags])
    assert (options.input, options.output) == (["file:///images"], "file:///results")
    options, _ = parse_arguments(["--mode=predict", "--input=~/images"])
    assert (options.input, options.output) == ([Path.home() / "images"], None)


def test_batch_without_ray_names_the_extra(monkeypatch):
    monkeypatch.setattr(batch, "REQUIRED_PACKAGES", ("missing_package",))
    assert 'pip install ".[ray]"' in get_exit_message("--mode=batch", "--input=images", "--output=results")
