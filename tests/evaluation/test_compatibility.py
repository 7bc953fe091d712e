"""Evaluations, recipe hashes and default directory names from release 0.3.0 stay valid.

stored/evaluation_0.3.0.zip scores run_format_3.zip on all of data.zip, with predict.level=1.
"""

import shutil
from pathlib import Path

import pytest

import mcan_jax
from mcan_jax.evaluation.model_metadata import compute_recipe_hash
from mcan_jax.storage.sources import read_model
from tests.helpers.commands import read_metrics, read_rows

pytestmark = pytest.mark.usefixtures("in_process")
STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("name", "recipe_hash", "checksum"),
    [
        ("run_format_1.zip", "45ef61", "0553cd46881e"),
        ("run_format_3.zip", "74b0e5", "61a081b98024"),
        ("model_format_1.safetensors", "3c79ae", "edb88b1d4e5b"),
        ("model_format_2.safetensors", "ed76de", "677b4903463c"),
    ],
)
def test_stored_model_keeps_its_recipe_hash_and_checksum(name, recipe_hash, checksum):
    if name.endswith(".zip"):
        shutil.unpack_archive(STORED / name, "run")
    model = read_model("run" if name.endswith(".zip") else STORED / name)
    assert (compute_recipe_hash(model), model.compute_checksum()[:12]) == (recipe_hash, checksum)


@pytest.mark.slow
def test_new_evaluation_matches_stored_one_and_keeps_its_directory_name():
    for name, directory in {"data": "data", "run_format_3": "run", "evaluation_0.3.0": "old"}.items():
        shutil.unpack_archive(STORED / f"{name}.zip", directory)
    result = mcan_jax.evaluate("run", split="all", overrides={"data.source": "data", "predict.level": 1})
    assert result.folder == Path("run/eval/data-all-epoch1-f1af97")
    assert read_metrics("old").keys() <= result.summary.keys()
    assert read_metrics("old")["model"].items() <= result.model.items()
    assert read_rows(Path("old/per_image.csv")) == read_rows(result.folder / "per_image.csv")
    assert mcan_jax.compare(["old", result]).rows[1]["iou_difference"] == 0
    assert mcan_jax.compare({"Seeds": ["old", result]}).rows[0]["runs"] == 2

    config = mcan_jax.get_config("mcan:folder", {"data.source": "data"})
    result = mcan_jax.evaluate(STORED / "model_format_2.safetensors", config, split="all")
    assert result.folder == Path("runs/eval/model_format_2.safetensors-data-all-a5b433")
    assert result.per_image["iou"] == pytest.approx(0.11415, abs=1e-3)
