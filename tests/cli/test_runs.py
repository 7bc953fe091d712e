"""End-to-end runs through the command line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest
from PIL import Image

from mcan_jax import cli
from mcan_jax.data import batches
from mcan_jax.models.encoders import pretrained
from mcan_jax.report.heat_maps import compute_grad_cam
from mcan_jax.storage.run import Run
from mcan_jax.training import initialization
from tests.helpers import sources
from tests.helpers.arrays import assert_close, count_elements
from tests.helpers.commands import get_exit_message, read_metrics, read_rows, replace_flags
from tests.helpers.toy_main import signal_at_step

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.slow]
MAIN = Path(__file__).parents[2] / "main.py"
MCAN = [
    "--config=mcan:folder",
    "--config.data.image_size=32",
    "--config.train.batch_size=4",
    "--config.train.epochs=4",
]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A finished run in its default directory, from a subprocess."""
    directory = tmp_path_factory.mktemp("trained")
    command = [*MCAN, f"--config.data.source={sources.write_split_source(directory / 'data', train=33)}"]
    environment = os.environ | {"TFDS_DATA_DIR": str(directory / "tfds")}
    process = subprocess.run(
        [sys.executable, MAIN, *command], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    (workdir,) = (directory / "runs").iterdir()
    return command, workdir, process


def read_history_without_times(workdir):
    return [row | {"seconds": None} for row in read_rows(workdir / "history.csv")]


def interrupt_run(monkeypatch, *arguments, step):
    with monkeypatch.context() as patch:
        patch.setattr(batches, "iterate_training_batches", signal_at_step(step))
        assert get_exit_message(*arguments) == 130


def test_training_reduces_loss_and_writes_run_files(finished_run):
    _, workdir, process = finished_run
    epochs = read_rows(workdir / "history.csv")
    assert [row["epoch"] for row in epochs] == ["1", "2", "3", "4"]
    assert float(epochs[-1]["loss"]) < float(epochs[0]["loss"])
    assert json.loads((workdir / "config.json").read_text())["config"]["train"]["epochs"] == 4
    assert list(workdir.glob("tensorboard/events.*"))

    (output,) = (workdir / "eval").iterdir()
    metrics, images = json.loads((output / "metrics.json").read_text()), read_rows(output / "per_image.csv")
    assert [row["id"] for row in images] == [f"case{number}" for number in range(200, 205)]
    assert (metrics["count"], metrics["overlap"]) == (5, [])
    assert metrics["per_image"]["iou"] == pytest.approx(np.mean([float(row["iou"]) for row in images]))
    assert metrics["per_image"]["iou"] > 0.4
    assert metrics["pooled"]["iou"] == pytest.approx(
        metrics["pooled"]["dice"] / (2 - metrics["pooled"]["dice"])
    )
    assert process.stdout.startswith("data, test, 5 images") and len(process.stdout.splitlines()) == 11


def test_eval_finds_default_run_and_reproduces_metrics(finished_run, monkeypatch, capsys):
    command, workdir, process = finished_run
    monkeypatch.chdir(workdir.parents[1])
    cli.main([*command, "--mode=eval"])
    assert capsys.readouterr().out == process.stdout


def test_eval_of_other_splits_uses_best_checkpoint(finished_run):
    _, workdir, _ = finished_run
    for split in ("val", "all"):
        cli.main(["--mode=eval", f"--workdir={workdir}", f"--split={split}", f"--output={split}"])
    val, all_splits = (json.loads(Path(split, "metrics.json").read_text()) for split in ("val", "all"))
    assert val["per_image"]["iou"] == max(float(row["val_iou"]) for row in read_history_without_times(workdir))
    assert (all_splits["count"], len(all_splits["overlap"])) == (41, 33)


def test_resumed_run_equals_uninterrupted_run_regardless_of_test_split(finished_run, monkeypatch):
    _, uninterrupted, _ = finished_run
    other_test = sources.write_split_source(Path("data"), train=33, test=2)
    command = [*MCAN, f"--config.data.source={other_test}", "--workdir=run"]
    interrupt_run(monkeypatch, *command, step=10)
    assert len(read_history_without_times(Path("run"))) == 1
    cli.main(command)
    assert read_history_without_times(Path("run")) == read_history_without_times(uninterrupted)
    assert_close(
        Run(Path("run")).load_best_model().variables, Run(uninterrupted).load_best_model().variables, 0
    )


def test_resume_rejects_other_config_or_data(finished_run):
    command, workdir, _ = finished_run
    before = (workdir / "config.json").read_text()
    assert "seed is 42 there and 7 here" in get_exit_message(
        *command, f"--workdir={workdir}", "--config.seed=7"
    )
    assert "train.init_from" in get_exit_message(
        *replace_flags(command, f"--workdir={workdir}", "--config.train.epochs=8")
    )
    other = [*MCAN, f"--config.data.source={sources.write_split_source(Path('other'))}", f"--workdir={workdir}"]
    for mode in ("train", "eval"):
        assert "other data" in get_exit_message(*other, f"--mode={mode}")
    assert (workdir / "config.json").read_text() == before


def test_second_process_is_rejected_by_lock(finished_run):
    command, workdir, _ = finished_run
    with filelock.FileLock(workdir / ".lock"):
        assert "Another process" in get_exit_message(*command, f"--workdir={workdir}")


def test_missing_latest_checkpoint_does_not_overwrite_best(finished_run):
    shutil.rmtree(shutil.copytree(finished_run[1], Path("run")) / "checkpoints/latest")
    assert "cannot resume" in get_exit_message(*finished_run[0], "--workdir=run")


def test_corrupt_or_newer_run_gives_error_message(finished_run):
    workdir = shutil.copytree(finished_run[1], Path("run"))
    for arrays in workdir.glob("checkpoints/best/*/arrays"):
        shutil.rmtree(arrays)
    assert "is corrupt" in get_exit_message("--mode=eval", "--workdir=run")
    for version, message in ((99, "newer release"), (2, "corrupt")):
        (workdir / "config.json").write_text(f'{{"format_version": {version}}}')
        assert message in get_exit_message("--mode=eval", "--workdir=run")


def test_report_has_curves_cases_and_heat_maps(finished_run):
    (page,) = finished_run[1].glob("eval/*/report.html")
    for text in ("Loss by epoch", "Worst: case2", "Probability", "Skip 1", "Skip 5", "132,689 parameters"):
        assert text in page.read_text()


def test_grad_cam_weights_each_channel_by_mean_gradient():
    class Linear:
        def apply(self, variables, images, *, train, probe):
            maps = probe("maps", images.transpose(0, 3, 1, 2), 1)
            return {"mask": 2 * maps[:, 0] - maps[:, 1]}

    images = np.array([[[[3, 1], [1, 1], [0, 5]]]], np.float32)  # The first two pixels are lesion.
    np.testing.assert_array_equal(compute_grad_cam(Linear(), {}, images)["maps"], [[[10, 2, 0]]])


def test_leak_record_survives_fine_tuning_and_export(finished_run):
    other = sources.write_flat_source(Path("other/train"), range(300, 304)).parent
    sources.write_flat_source(other / "val", [310])
    fine_tuning = ["--config.train.epochs=1", f"--config.train.init_from={finished_run[1]}", "--workdir=run"]
    cli.main(replace_flags(MCAN, f"--config.data.source={other}", *fine_tuning))
    cli.main(["--mode=export", "--model=run", "--output=model.safetensors"])
    assert b"case" not in Path("model.safetensors").read_bytes()[:20_000]

    for number in (0, 7, 301, 400, 401):
        sources.write_near_duplicate(Path("copies/test"), number, f"copy{number}")
    cli.main(
        [MCAN[0], "--config.data.source=copies", "--mode=eval", "--model=model.safetensors", "--output=out"]
    )
    unseen = [
        float(row["iou"]) for row in read_rows(Path("out/per_image.csv")) if row["seen_in_training"] == "false"
    ]
    assert read_metrics("out")["overlap"] == ["copy0", "copy301", "copy7"] and len(unseen) == 2
    assert read_metrics("out")["without_overlap"]["per_image"]["iou"] == pytest.approx(np.mean(unseen))


def test_exported_model_scores_as_run_and_contains_no_path(finished_run, capsys):
    command, workdir, process = finished_run
    cli.main(["--mode=export", f"--model={workdir}", "--output=model.safetensors"])
    content = Path("model.safetensors").read_bytes()
    assert str(workdir.parents[1]).encode() not in content and b"a folder of images" in content
    capsys.readouterr()
    cli.main(["--mode=eval", "--config=mcan:folder", command[-1], "--model=model.safetensors"])
    assert capsys.readouterr().out.splitlines()[:4] == process.stdout.splitlines()[:4]


def test_evaluation_scores_the_masks_that_prediction_writes(finished_run):
    _, workdir, _ = finished_run
    test, threshold = workdir.parents[1] / "data/test", "--config.predict.threshold=0.7"
    cli.main(["--mode=predict", f"--model={workdir}", f"--input={test / 'images'}", threshold])
    cli.main(["--mode=eval", f"--workdir={workdir}", "--output=scores", threshold])
    for row in read_rows(Path("scores/per_image.csv")):
        paths = f"predictions/{row['id']}_segmentation.png", test / f"masks/{row['id']}.png"
        predicted, ground_truth = (np.asarray(Image.open(path)) > 0 for path in paths)
        assert (predicted & ground_truth).sum() / (predicted | ground_truth).sum() == float(row["iou"])


def test_fine_tuning_loads_initial_weights_and_keeps_training_record(finished_run):
    command, workdir, _ = finished_run
    fine_tuning = replace_flags(command, "--config.train.epochs=1", "--config.train.learning_rate=1e-9")
    cli.main([*fine_tuning, f"--config.train.init_from={workdir}", "--workdir=run"])
    initial, tuned = Run(workdir).load_best_model(), Run(Path("run")).load_best_model()
    assert_close(tuned.variables, initial.variables, floor=0.01)
    assert tuned.training[:-1] == initial.training and tuned.training[-1]["epoch"] <= 1
    other = [*fine_tuning, "--config.train.init_from=bundled", "--config.model.aeam=false"]
    assert "Add --config.model.aeam=True" in get_exit_message(*other)


def test_user_errors_create_no_run_directory():
    command = [*MCAN, f"--config.data.source={sources.write_split_source(Path('data'), train=3)}"]
    assert "fewer than a batch of 4" in get_exit_message(*command)
    assert "Train first" in get_exit_message(*command, "--mode=eval")
    assert not Path("runs").exists()


def test_non_finite_loss_stops_training(finished_run, monkeypatch):
    monkeypatch.setattr(initialization, "init_variables", lambda model, seed, image_size: nan_variables)
    nan_variables = jax.tree.map(
        lambda weights: weights * np.nan, Run(finished_run[1]).load_best_model().variables
    )
    assert "not finite at step 1" in get_exit_message(*finished_run[0], "--workdir=run")
    assert not Path("run/checkpoints").exists()


def test_small_lcaunet_trains_resumes_and_evaluates_offline(monkeypatch, capsys):
    loaded = {}

    def load_trunk(source, target):
        loaded.update(jax.tree.map(lambda weights: np.asarray(weights) / 2, target))
        return loaded

    encoders = pretrained.FIXED_ENCODERS
    monkeypatch.setitem(encoders, "pidinet", encoders["pidinet"]._replace(load_weights=load_trunk))
    fields = {
        "data.source": sources.write_split_source(Path("data"), train=4, val=1, test=1),
        "model.width": 32,
        "model.edge_width": 4,
        "model.depths": "1,1,1,1",
        "pretrained.swin": "",
        "pretrained.pidinet": "trunk.pth",
        "train.epochs": 2,
        "train.batch_size": 2,
        "train.micro_batch_size": 1,
    }
    command = [
        "--config=lcaunet_paper:folder",
        "--workdir=run",
        *(f"--config.{k}={v}" for k, v in fields.items()),
    ]
    interrupt_run(monkeypatch, *command, step=0)

    monkeypatch.delattr(pretrained, "load_encoders")  # Neither resuming nor evaluating may fetch anything.
    cli.main(command)
    result = capsys.readouterr().out
    cli.main(["--mode=eval", "--workdir=run"])
    assert capsys.readouterr().out == result
    first, second = (float(row["loss"]) for row in read_history_without_times(Path("run")))
    assert second < first
    (page,) = Path("run").glob("eval/*/report.html")
    assert "Edge encoder 4" in page.read_text() and "Body encoder 1" in page.read_text()
    assert_close(Run(Path("run")).load_best_model().variables["params"]["edge_trunk"], loaded, 0)

    subprocess.run([sys.executable, MAIN, "--mode=export", "--model=run", "--output=model.onnx"], check=True)
    assert Path("model.onnx").stat().st_size > 4 * count_elements(
        Run(Path("run")).load_best_model().variables["params"]["decoder"]
    )
