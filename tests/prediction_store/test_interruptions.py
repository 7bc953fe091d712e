"""Prediction in processes that run concurrently, are killed, or fill the disk."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mcan_jax.prediction_store import batch_commit
from mcan_jax.prediction_store.bulk_prediction import predict_all
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from tests.helpers.fake_predictor import FakePredictor, read_verified_rows, save_image


@pytest.fixture(scope="module")
def start_process():
    """Starts a process, from a fork server that has imported this module once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])

    def start_process(function, *arguments):
        process = context.Process(target=function, args=arguments)
        process.start()
        return process

    return start_process


def wait_for_exit(process):
    process.join()
    return process.exitcode


def run_predict(images, output, threshold=0.5):
    batch_commit.MIN_BATCH_SECONDS = batch_commit.SECONDS_PER_REWRITTEN_ROW = 0
    predict_all(FakePredictor(threshold), [images], output, save="overlays").check()


def predict_until_killed(images, output, threshold, rename_count):
    original_replace, counter = os.replace, itertools.count()

    def replace_or_kill(*arguments):
        if next(counter) == rename_count:
            os.kill(os.getpid(), signal.SIGKILL)
        original_replace(*arguments)

    os.replace = replace_or_kill
    run_predict(images, output, threshold)


def predict_with_file_size_limit(images, output, threshold, max_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    try:
        predict_all(FakePredictor(threshold), [images], output)
    except OSError as error:
        sys.exit(error.errno)


def save_images(directory, seeds):
    for index, seed in enumerate(seeds):
        save_image(directory / f"{index}.png", seed)
    return directory


def read_png_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.png")}


def test_three_concurrent_commands_leave_one_row_for_each_mask(start_process, tmp_path):
    first, second = save_images(tmp_path / "a", range(20)), save_images(tmp_path / "b", range(20, 40))
    processes = [start_process(run_predict, images, tmp_path / "out") for images in (first, second, first)]
    assert [wait_for_exit(process) for process in processes] == [0, 0, 0]
    rows = read_verified_rows(tmp_path / "out")
    assert len(rows) == len(list(tmp_path.glob("out/*_segmentation.png"))) == 40
    for row in rows.values():
        assert int(row["area"]) == np.count_nonzero(FakePredictor().predict(row["file"]).mask)


@pytest.mark.parametrize("has_existing_masks", [False, True])
def test_kill_before_any_rename_leaves_correct_rows_and_a_rerun_finishes(
    start_process, tmp_path, has_existing_masks
):
    images, output = save_images(tmp_path / "images", range(2)), tmp_path / "out"
    for name, threshold in (("old", 0.5), ("new", 0.7)):
        predict_all(FakePredictor(threshold), [images], tmp_path / name, save="overlays")
    old, new = read_png_files(tmp_path / "old"), read_png_files(tmp_path / "new")

    for rename_count in itertools.count():
        shutil.rmtree(output, ignore_errors=True)
        if has_existing_masks:
            shutil.copytree(tmp_path / "old", output)
        if not (code := wait_for_exit(start_process(predict_until_killed, images, output, 0.7, rename_count))):
            break
        assert code == -signal.SIGKILL
        files = read_png_files(output)
        assert read_verified_rows(output).keys() <= files.keys()
        assert files.items() <= old.items() | new.items()
        for name in files:
            mask = name.replace("overlay", "segmentation")
            assert (files[name] == new[name]) == (files[mask] == new[mask])

        PredictionDirectory(output).export()  # As any other command would.
        masks = {name: content for name, content in read_png_files(output).items() if "segmentation" in name}
        assert read_verified_rows(output).keys() == masks.keys() >= {name for name in files if name in masks}

        predictor = FakePredictor(0.7)
        predict_all(predictor, [images], output, save="overlays").check()
        assert len(predictor.ensemble.calls) == 2 - len(masks.items() & new.items())
        assert read_png_files(output) == new and read_verified_rows(output) == read_verified_rows(
            tmp_path / "new"
        )
        state_files = {path.name for path in (output / ".mcan").iterdir()}
        assert state_files <= {"lock", "export.lock", "records.sqlite", "backup.sqlite"}
    assert rename_count >= 7


def test_full_disk_keeps_what_fitted(start_process, tmp_path):
    images, output = save_images(tmp_path / "images", range(30)), tmp_path / "out"
    predict_all(FakePredictor(), [images / "0.png"], output)
    max_bytes = (output / ".mcan/records.sqlite").stat().st_size
    # SQLite reports a file size limit as an I/O error or as a full disk.
    full_disk_codes = (errno.EFBIG, errno.EIO, errno.ENOSPC)
    assert (
        wait_for_exit(start_process(predict_with_file_size_limit, images, output, 0.5, max_bytes))
        in full_disk_codes
    )
    kept = read_verified_rows(output)
    assert 1 < len(kept) < 30 and kept.keys() == read_png_files(output).keys()
    assert predict_all(FakePredictor(), [images], output).written == 30 - len(kept)

    before = read_verified_rows(output)
    assert (
        wait_for_exit(start_process(predict_with_file_size_limit, images, output, 0.7, 5000)) in full_disk_codes
    )
    assert read_verified_rows(output) == before
    assert all(Image.open(Path(output, mask)).size == (96, 72) for mask in before)
