import zipfile
from pathlib import Path

import pytest

pytest.importorskip("ray.data")

import pyarrow as pa
from pyarrow import fs

import mcan_jax
from mcan_jax.batch.listing import InputFile
from mcan_jax.batch.output import OutputDirectory

SETTINGS, FILES = {"model": ["checksum"], "crop-size": 224}, [InputFile("/images/a.jpg", 100, 1)]


def create_shard(*keys):
    errors = pa.nulls(len(keys), pa.string())
    return pa.table({"error": keys, "file": keys, "review": [True] * len(keys), "predicted_error": errors})


@pytest.fixture
def directory(tmp_path):
    directory = OutputDirectory(fs.LocalFileSystem(), str(tmp_path / "results"), "file")
    with directory.open():
        directory.record_job(SETTINGS, directory.check_job(SETTINGS, FILES))
        directory.write_shard(create_shard("a", "b"))
    return directory


def test_retried_write_replaces_its_shard(directory):
    directory.write_shard(create_shard("a", "b"))
    directory.write_shard(create_shard("c"))
    finished = directory.read_finished_rows()
    assert (finished.keys, finished.flagged_count, finished.errors) == ({"a", "b", "c"}, 3, [])
    assert len(list(Path(directory.path).glob("*.parquet"))) == 2


def test_overlapping_shard_is_deleted(directory):
    directory.write_shard(create_shard("b", "c"))
    assert directory.read_finished_rows().keys in ({"a", "b"}, {"b", "c"})
    assert len(list(Path(directory.path).glob("*.parquet"))) == 1


def test_corrupt_shard_is_reported(directory):
    next(Path(directory.path).glob("*.parquet")).write_bytes(b"")
    with pytest.raises(mcan_jax.DataError, match=r"is corrupt\. Delete it"):
        directory.read_finished_rows()


def test_changed_file_is_refused_even_after_a_run_without_it(directory, caplog):
    directory.record_job(SETTINGS, directory.check_job(SETTINGS, [InputFile("/images/b.jpg", 1, 1)]))
    assert "gone, but keep their rows: 1" in caplog.text
    for changed_file in (FILES[0]._replace(size=101), FILES[0]._replace(mtime_ns=2)):
        with pytest.raises(mcan_jax.UserError, match=r"such as /images/a\.jpg"):
            directory.check_job(SETTINGS, [changed_file])


def test_directory_without_shards_accepts_other_settings(directory):
    next(Path(directory.path).glob("*.parquet")).unlink()
    assert directory.check_job({}, []) == {}


def test_open_removes_partial_files_and_excludes_a_second_job(directory):
    (partial_file := Path(directory.path, ".partial-0")).touch()
    with directory.open(), pytest.raises(mcan_jax.UserError, match="Another job"), directory.open():
        pass
    assert not partial_file.exists()


def test_directory_with_other_files_is_refused(tmp_path):
    (tmp_path / "predictions.csv").touch()
    directory = OutputDirectory(fs.LocalFileSystem(), str(tmp_path), "file")
    with pytest.raises(mcan_jax.UserError, match="not from --mode=batch"), directory.open():
        pass


def test_stored_format_1_resumes(tmp_path):
    zipfile.ZipFile(Path(__file__).parents[1] / "stored/batch_format_1.zip").extractall(tmp_path)
    directory = OutputDirectory(fs.LocalFileSystem(), str(tmp_path), "file")
    settings = mcan_jax.BatchPredictor("bundled").settings
    settings |= {"input": ["/images"], "input-kind": "images", "model": ["checksum"]}
    assert directory.check_job(settings, FILES) == {"/images/a.jpg": [100, 1]}
    assert directory.read_finished_rows().keys == {"/images/a.jpg"}
