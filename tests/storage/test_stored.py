"""Files that a release stored must open in every later one. Add samples to stored/, and never regenerate one.

Each run was stopped after the first of its two epochs, on data.zip: a flat directory with every image twice.
"""

import shutil
from pathlib import Path
from statistics import fmean

import pytest

import mcan_jax
from mcan_jax import cli
from mcan_jax.data.loading import prepare_dataset
from mcan_jax.evaluation.mask_sources import ModelMaskSource, create_mask_loss_fn
from mcan_jax.evaluation.scoring import compute_validation_metrics
from mcan_jax.models import losses
from mcan_jax.storage.sources import open_model
from tests.helpers.commands import read_metrics, read_rows

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.slow]
STORED = Path(__file__).parents[1] / "stored"


def unpack_sample(name, directory):
    shutil.unpack_archive(STORED / f"{name}.zip", directory)
    return Path(directory)


def assert_val_loss_matches_history(model, run, **splitting):
    examples = prepare_dataset("folder", "data", 32, duplicate_search="upright", **splitting).get_split("val")
    mask_source = ModelMaskSource(open_model(model), loss=create_mask_loss_fn(losses.get_loss("bce_dice")))
    val_loss = fmean(image.loss for image in compute_validation_metrics(mask_source, examples, label="val"))
    assert val_loss == pytest.approx(float(read_rows(run / "history.csv")[0]["val_loss"]), rel=1e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_old_run_evaluates_on_its_own_splits_and_resumes(version):
    unpack_sample("data", "data")
    run = unpack_sample(f"run_format_{version}", "run")
    assert_val_loss_matches_history(run, run, group_duplicates=version > 1)
    cli.main(["--mode=eval", "--workdir=run", "--split=train", "--output=scores"])
    assert len(read_metrics("scores")["overlap"]) == read_metrics("scores")["count"] >= 4

    (first,) = read_rows(run / "history.csv")
    for _ in range(2):  # The first pass rewrites config.json.
        cli.main(["--workdir=run", "--config.data.source=data", "--config.train.checkpoint_minutes=5"])
        before, after = read_rows(run / "history.csv")
        assert before == first and after["epoch"] == "2" and float(after["val_loss"]) < float(first["val_loss"])


def test_model_file_format_1_loads():
    unpack_sample("data", "data")
    path = STORED / "model_format_1.safetensors"
    assert_val_loss_matches_history(path, unpack_sample("run_format_2", "run"))
    assert mcan_jax.load(path).predict("data/images/a0.bmp").mask.shape == (30, 40)


def test_prepared_dataset_loads_without_its_source(data_dir):
    unpack_sample("prepared_1.0.0", data_dir)
    stored = {
        example["id"]: example["image"].tobytes()
        for example in prepare_dataset("folder", "", 32).get_split("all")
    }
    fresh = prepare_dataset("folder", str(unpack_sample("data", "data")), 32).get_split("all")
    assert stored == {example["id"]: example["image"].tobytes() for example in fresh} and len(stored) == 8


def test_run_and_model_file_with_batch_stats_load():
    """A U-Net, in run format 3 and model file format 2."""
    unpack_sample("data", "data")
    run = unpack_sample("run_format_3", "run")
    for model in (run, STORED / "model_format_2.safetensors"):
        assert_val_loss_matches_history(model, run)
    cli.main(["--workdir=run", "--config.data.source=data"])
    assert [row["epoch"] for row in read_rows(run / "history.csv")] == ["1", "2"]
