"""`prepare` writes each split's ids, so that another tool can train on the same split."""

import os
from pathlib import Path

import pytest

import mcan_jax
from mcan_jax import cli
from mcan_jax.data.loading import prepare_dataset
from tests.helpers import sources
from tfds_isic.manifest import SPLITS

pytestmark = pytest.mark.usefixtures("in_process")


def make_config(**fields):
    data = {"source": "data", "image_size": 128} | fields
    return mcan_jax.get_config("mcan:folder", {f"data.{name}": value for name, value in data.items()})


def read_id_lists(directory):
    return {split: Path(directory, f"{split}.txt").read_text(encoding="utf-8").splitlines() for split in SPLITS}


def test_id_lists_match_dataset_and_source_is_unmodified():
    source = sources.write_flat_source(Path("data"), range(10))
    sources.write_pair(source / "images/café 1.png", source / "masks/café 1.png", 10)
    source_files = set(source.rglob("*"))
    result, dataset = mcan_jax.prepare(make_config()), prepare_dataset(**make_config().data)
    assert read_id_lists(result.ids_folder) == result.ids and str(result.ids_folder) in str(result)
    for split in SPLITS:
        assert result.ids[split] == sorted(example["id"].decode() for example in dataset.get_split(split))
    with pytest.raises(mcan_jax.UserError, match="inside the data source"):
        mcan_jax.prepare(make_config(), output="data/lists")
    assert set(source.rglob("*")) == source_files


def test_stale_id_list_is_replaced():
    sources.write_split_source(Path("data"))
    sources.write_split_source(Path("other"), test=0)
    assert len(mcan_jax.prepare(make_config(), output="lists").ids["test"]) == 5
    mcan_jax.prepare(make_config(source="other"), output="lists")
    assert read_id_lists("lists")["test"] == []


def test_each_fold_gets_subdirectory_of_output():
    sources.write_flat_source(Path("data"), range(9))
    for fold in (1, 2, 3):
        fields = ["--config.data.source=data", "--config.data.folds=3", f"--config.data.fold={fold}"]
        cli.main(["--mode=prepare", "--config=mcan:folder", *fields, "--output=lists"])
    test_ids = [id for fold in (1, 2, 3) for id in read_id_lists(f"lists/fold{fold}")["test"]]
    assert sorted(test_ids) == [f"case{number}" for number in range(9)]


def test_each_source_gets_id_lists_without_excluded_duplicates():
    sources.write_split_source(Path("data"), train=2, val=1, test=1)
    sources.write_flat_source(Path("more/train"), [50])
    sources.write_flat_source(Path("more/val"), [51])
    sources.write_pair(Path("more/test/images/case200.png"), Path("more/test/masks/case200.png"), 52)
    sources.write_near_duplicate(Path("more/test"), 0, "trained_on")
    result = mcan_jax.prepare(make_config(also="folder:more"), output="lists")
    assert read_id_lists("lists")["test"] == ["case200", "case200@2"]
    assert read_id_lists("lists/source2") == {"train": ["case50"], "val": ["case51"], "test": ["case200"]}
    assert "source2 has those of more" in str(result)


def test_read_only_dataset_still_returns_ids(monkeypatch):
    sources.write_split_source(Path("data"))
    ids = mcan_jax.prepare(make_config()).ids
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions would not stop root.
    result = mcan_jax.prepare(make_config())
    assert (result.ids, result.ids_folder) == (ids, None) and "--output" in str(result)
