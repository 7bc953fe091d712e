"""The precedence, scope and removal of scales."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from lesion_io.errors import UserError
from mcan_jax import cli
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from tests.helpers.fake_predictor import FakePredictor, read_verified_rows, save_image
from tests.prediction_store.helpers import OUTPUT, run_predict, save_dicom

pytestmark = pytest.mark.usefixtures("in_process")


def read_scales():
    """Returns each row's scale and source by file name, after checking its millimeters against them."""
    scales = {}
    for row in read_verified_rows(OUTPUT).values():
        if mm_per_pixel := float(row["mm_per_pixel"] or 0):
            assert float(row["diameter_mm"]) == pytest.approx(mm_per_pixel * float(row["diameter"]), rel=1e-5)
            assert float(row["area_mm2"]) == pytest.approx(mm_per_pixel**2 * int(row["area"]), rel=1e-5)
        else:
            assert row["diameter_mm"] == row["area_mm2"] == row["scale_source"] == ""
        scales[Path(row["file"]).stem] = (mm_per_pixel, row["scale_source"]) if mm_per_pixel else None
    return scales


def test_scale_precedence_and_each_scale_can_be_removed():
    path = save_dicom("images/a.dcm", [0.3, 0.3])
    FakePredictor().predict(path, mm_per_pixel=0.4).save(OUTPUT)
    directory = PredictionDirectory(OUTPUT)
    directory.set_scale("a", 0.5)
    run_predict(mm_per_pixel=0.2)
    directory.set_shared_scale("a", 0.1)
    for expected in ((0.5, "manual"), (0.4, "argument"), (0.3, "dicom"), (0.2, "command"), (0.1, "shared")):
        assert read_scales() == {"a": expected}
        directory.remove_scale("a")
    path.write_bytes(path.read_bytes().replace(b"Roe^Ann", b"Doe^Ann"))
    assert run_predict()[1] == 0 and read_scales() == {"a": None}


def test_shared_scale_reaches_only_its_own_size_and_a_commands_only_its_inputs():
    save_image("images/a.png"), save_image("images/large.png", 1, size=(120, 90))
    run_predict()
    PredictionDirectory(OUTPUT).set_shared_scale("a", 0.1)
    run_predict(save_image("study/b.png", 2), mm_per_pixel=0.2)
    run_predict(save_image("portrait.png", 3, size=(72, 96)), save_image("small.png", 4, size=(40, 30)))
    shared = (0.1, "shared")
    assert read_scales() == {
        "a": shared,
        "large": None,
        "b": (0.2, "command"),
        "portrait": shared,
        "small": None,
    }


def test_command_removes_scales_from_its_inputs():
    save_image("images/a.png"), save_dicom("images/b.dcm", [0.3, 0.3], 1), save_image("c.png", 2, size=(40, 30))
    run_predict("images", "c.png", mm_per_pixel=0.2)
    PredictionDirectory(OUTPUT).set_shared_scale("a", 0.1)
    run_predict(remove_scale="command")
    assert read_scales() == {"a": (0.1, "shared"), "b": (0.3, "dicom"), "c": (0.2, "command")}
    cli.main(
        ["--mode=predict", "--model=bundled", "--input=images", f"--output={OUTPUT}", "--remove-scale=all"]
    )
    assert read_scales() == {"a": None, "b": None, "c": (0.2, "command")}
    with pytest.raises(UserError, match="no scale source ruler"):
        run_predict(remove_scale="ruler")


def test_uncalibrated_dicom_spacing_gives_no_millimeters_and_one_warning(caplog):
    for seed in range(2):
        save_dicom(f"images/{seed}.dcm", [1, 1], seed, is_calibrated=False)
    run_predict()[0].check()
    assert read_scales() == {"0": None, "1": None} and caplog.text.count("Spacing") >= 1
    assert len([record for record in caplog.records if ".dcm" in record.message]) == 1


@pytest.mark.parametrize("mm_per_pixel", [None, 0.05])
def test_row_equals_the_result_for_non_square_pixels(mm_per_pixel):
    result = FakePredictor().predict(save_dicom("a.dcm", [0.1, 0.2]), mm_per_pixel=mm_per_pixel)
    result.save(OUTPUT)
    record = PredictionDirectory(OUTPUT).get_record("a")
    assert record.measures == result.measures == record.lesions[0].measures
    assert record.measures.area_mm2 == pytest.approx(record.measures.area * (mm_per_pixel or 0.2) ** 2 / 2)


@pytest.mark.parametrize("scale", [0, -1, math.nan, math.inf, "0.1"])
def test_invalid_scale_is_refused(scale):
    run_predict(save_image("a.png"))
    directory = PredictionDirectory(OUTPUT)
    for set_scale in (directory.set_scale, directory.set_shared_scale):
        with pytest.raises(UserError, match="must be above 0"):
            set_scale("a", scale)
    with pytest.raises(UserError, match="must be above 0"):
        run_predict("a.png", mm_per_pixel=scale)


def test_numpy_scalars_are_valid_keys_and_scales():
    run_predict(save_image("a.png"))
    PredictionDirectory(OUTPUT).set_shared_scale(np.int64(1), np.float32(0.5))
    assert read_scales() == {"a": (0.5, "shared")}


def test_deleting_one_of_two_copies_neither_restores_nor_loses_a_scale():
    shutil.copy(save_dicom("images/a.dcm", [0.3, 0.3]), "images/a_copy.dcm")
    shutil.copy(save_image("images/b.png", 1), "images/b_copy.png")
    run_predict()
    directory = PredictionDirectory(OUTPUT)
    directory.remove_scale("a_copy"), directory.set_scale("b", 0.1), directory.set_scale("b_copy", 0.2)
    Path("images/a.dcm").unlink(), Path("images/b.png").unlink()
    run_predict()
    assert read_scales() == {"a_copy": None, "b": (0.1, "manual"), "b_copy": (0.2, "manual")}
