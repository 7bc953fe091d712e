"""`data.also`: several sources in one run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mcan_jax
from lesion_io.errors import DataError, UserError
from mcan_jax.data import duplicates
from mcan_jax.data.loading import prepare_dataset
from tests.helpers.commands import read_rows
from tests.helpers.sources import write_flat_source, write_near_duplicate, write_pair
from tfds_isic.manifest import SPLITS

pytestmark = pytest.mark.usefixtures("in_process")
FIRST, SECOND = Path("Smith/data"), Path("Jones, Ann/data")
DATA_FIELDS = {"data.source": str(FIRST), "data.also": f"folder:{SECOND}", "data.image_size": 32}
TRAIN_FIELDS = {
    "model.name": "tests.helpers.user_models:BatchNormModel",
    "train.epochs": 1,
    "train.batch_size": 3,
}


@pytest.fixture(autouse=True)
def source_directories(in_process):
    """Two sources with the same directory name, which share the id case100 and four images."""
    for split, numbers in {"train": range(4), "val": (50, 51), "test": (100, 101, 102)}.items():
        write_flat_source(FIRST / split, numbers)
    for split, numbers in {"train": range(200, 204), "val": (250,), "test": (300,)}.items():
        write_flat_source(SECOND / split, numbers)
    write_pair(SECOND / "test/images/case100.png", SECOND / "test/masks/case100.png", 301)
    write_near_duplicate(SECOND / "train", 101, "from_test")
    write_near_duplicate(SECOND / "val", 0, "from_train")
    write_near_duplicate(SECOND / "test", 50, "from_val")
    write_near_duplicate(SECOND / "test", 102, "twice")


def make_config(fields=None):
    return mcan_jax.get_config("mcan:folder", DATA_FIELDS | (fields or {}))


def get_ids(dataset, split):
    return [example["id"].decode() for example in dataset.get_split(split)]


def test_sources_keep_their_splits_and_exclude_leaked_images():
    small, large = (prepare_dataset(**make_config({"data.image_size": size}).data) for size in (32, 128))
    assert small.count_examples("train") == 9 and small.count_examples_by_source("train") == [4, 5]
    assert small.count_examples("all") == 16 == len(set(get_ids(small, "all")))
    assert sorted(get_ids(small, "val")) == ["case250", "case50", "case51"]
    assert sorted(get_ids(small, "test")) == ["case100", "case100@2", "case102", "case300"]
    excluded = small.describe_excluded_duplicates("test")
    assert "case101 in test of data (1) is from_test in train of data (2)" in excluded
    assert not duplicates.find_cross_split_duplicates(large)
    assert small.digest == large.digest
    assert all(get_ids(small, split) == get_ids(large, split) for split in SPLITS)
    examples = dict(zip(get_ids(large, "test"), large.get_split("test"), strict=True))
    for id, source in (("case100", FIRST), ("case100@2", SECOND)):
        assert np.array_equal(large.read_display_image(examples[id], size=128), examples[id]["image"])
        assert [file.path for file in large.get_image_files(id)] == [
            source.resolve() / "test/images/case100.png"
        ]


def test_evaluation_reports_metrics_per_source():
    shutil.copytree(FIRST / "test/masks", "masks")
    shutil.copy(SECOND / "test/masks/case300.png", "masks")
    shutil.copy(SECOND / "test/masks/case300.png", "masks/case100@2.png")
    scores = mcan_jax.evaluate(config=make_config(), predictions="masks", output="scores")
    first, second = json.loads(Path("scores/metrics.json").read_text())["by_source"].values()
    assert first["per_image"]["iou"] == 1 and 0.5 <= second["per_image"]["iou"] < 1
    assert scores.per_image["iou"] == pytest.approx((1 + second["per_image"]["iou"]) / 2)
    assert len(scores.left_out) == 3 and "duplicates of another source: 3" in str(scores)
    titles = {row["id"]: row["source"] for row in read_rows(Path("scores/per_image.csv"))}
    assert titles["case100"] == "data (1)" and titles["case100@2"] == "data (2)"
    for text in (str(scores), scores._repr_html_(), Path("scores/report.html").read_text()):
        assert "data (1), test, 2 images" in text and "data (2), test, 2 images" in text


def test_run_records_every_source_without_paths_and_resumes_after_move():
    run = mcan_jax.train(make_config(TRAIN_FIELDS), "run")
    assert run.read_config().data.also == f"folder:{SECOND.resolve()}"
    (training,) = run.load_best_model().training
    assert training["data"]["title"] == "a folder of images + a folder of images"
    assert len(duplicates.decode_descriptors(training, "train").hashes) == 9
    content = mcan_jax.export(run, "model.safetensors").read_bytes()
    assert not any(name in content for name in (b"Smith", b"Jones", b"data (", b"case"))

    SECOND.rename("moved")
    assert (
        mcan_jax.train(make_config(TRAIN_FIELDS | {"data.also": "folder:moved"}), "run").history == run.history
    )
    with pytest.raises(UserError, match="a run on other data"):
        mcan_jax.train(make_config(TRAIN_FIELDS | {"data.also": ""}), "run")


def test_fine_tuning_on_overlapping_data_stores_each_descriptor_once():
    write_flat_source(Path("old/train"), [0, 1, 2, 400])
    write_flat_source(Path("old/val"), [50])
    mcan_jax.train(make_config(TRAIN_FIELDS | {"data.source": "old", "data.also": ""}), "first")
    run = mcan_jax.train(
        make_config(TRAIN_FIELDS | {"train.init_from": "first", "train.keep": "last"}), "second"
    )
    records = run.load_best_model().training
    assert [len(duplicates.decode_descriptors(each, "train").hashes) for each in records] == [1, 9]
    assert [len(duplicates.decode_descriptors(each, "val").hashes) for each in records] == [0, 3]


def test_data_also_parses_several_sources():
    also = make_config({"data.also": f"ph2, folder:{SECOND},ham10000:~/ham,synthetic,"}).data.also
    assert also == f"ph2,folder:{SECOND.resolve()},ham10000:{Path.home().resolve() / 'ham'},synthetic"
    assert make_config({"data.also": also}).data.also == also


@pytest.mark.parametrize(
    ("also", "message"),
    [
        ("my_data", "NAME:DIRECTORY"),
        ("folder", "NAME:DIRECTORY"),
        ("ph2:a,ham:b", "Invalid source 'ham:b'"),
        ("synthetic:a", "folder:a"),
        ("folder:missing", "missing, of data.also"),
        (f"folder:{FIRST}", "each one once"),
    ],
)
def test_invalid_data_also_names_cause(also, message):
    with pytest.raises((UserError, DataError), match=message):
        mcan_jax.prepare(make_config({"data.also": also}))


@pytest.mark.parametrize("weights", ["1", "1,2,3", "1,0", "1,-1", "1,nan", "1,inf", "1,two"])
def test_invalid_source_weights_are_rejected(weights):
    with pytest.raises(UserError, match=r"Invalid train.source_weights.*2 in all"):
        mcan_jax.train(make_config(TRAIN_FIELDS | {"train.source_weights": weights}), "run")
