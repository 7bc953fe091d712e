"""Recovery from SIGKILL, corrupt checkpoints and a full disk, with a model that compiles quickly."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import orbax.checkpoint as ocp
import pytest

from mcan_jax import cli
from mcan_jax.models import registry
from mcan_jax.storage.run import Run
from tests.helpers import sources
from tests.helpers.arrays import assert_close
from tests.helpers.commands import get_exit_message, read_rows, replace_flags

pytestmark = pytest.mark.usefixtures("in_process")
ROOT = Path(__file__).parents[2]
FIELDS = {"data.image_size": 32, "train.batch_size": 4, "train.epochs": 2, "train.learning_rate": 0.05}
KILL_COUNT = int(os.environ.get("MCAN_TEST_KILLS", 4))


@pytest.fixture(autouse=True)
def command(tmp_path, in_process, monkeypatch):
    monkeypatch.setitem(registry.MODELS, "mcan", "tests.helpers.toy_main:ToyModel")
    fields = FIELDS | {"data.source": sources.write_split_source(tmp_path / "data", train=20)}
    return ["--config=mcan:folder", *(f"--config.{name}={value}" for name, value in fields.items())]


@pytest.fixture
def reference_run(command):
    cli.main([*command, "--workdir=reference"])
    return Path("reference")


def assert_same_run(first, second):
    histories = ([row | {"seconds": None} for row in read_rows(run / "history.csv")] for run in (first, second))
    assert next(histories) == next(histories)
    assert_close(Run(first).load_best_model().variables, Run(second).load_best_model().variables, 0)


def get_newest_checkpoint(directory):
    return max(directory.iterdir(), key=lambda path: int(path.name))


def flip_weight_bit(checkpoint):
    for path in (path for path in checkpoint.glob("arrays/**/d/*") if path.is_file()):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def edit_metadata(checkpoint):
    path = checkpoint / "notes/metadata"
    path.write_text(path.read_text().replace('"loss": 0', '"loss": 9').replace('"loss": 1', '"loss": 9'))


def truncate_files(checkpoint):
    for path in filter(Path.is_file, checkpoint.rglob("*")):
        path.write_bytes(b"")


def test_resume_after_sigkill_matches_uninterrupted_run(command, tmp_path):
    """The run saves at every step, so most kills interrupt a save."""
    command = replace_flags(command, f"--config.train.epochs={KILL_COUNT}")
    cli.main([*command, "--workdir=reference"])
    command += [f"--workdir={tmp_path / 'killed'}", "--config.train.checkpoint_minutes=0"]
    delays = random.Random(0)
    for _ in range(KILL_COUNT):
        arguments = [sys.executable, "-m", "tests.helpers.toy_main", *command]
        with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
            assert any("Resuming" in line or "first step is done" in line for line in process.stderr)
            before = set(Path("killed").glob("checkpoints/latest/*"))
            while process.poll() is None and set(Path("killed").glob("checkpoints/latest/*")) == before:
                time.sleep(0.005)
            time.sleep(delays.uniform(0, 0.4))
            process.kill()
    cli.main(command)
    assert_same_run(Path("killed"), Path("reference"))


@pytest.mark.parametrize(
    ("corrupt", "kinds"),
    [(flip_weight_bit, ["latest"]), (edit_metadata, ["best"]), (truncate_files, ["latest", "best"])],
)
def test_resume_from_corrupt_checkpoint_matches_uninterrupted_run(
    command, reference_run, corrupt, kinds, caplog
):
    run = shutil.copytree(reference_run, Path("run"))
    for kind in kinds:
        checkpoint = get_newest_checkpoint(run / "checkpoints" / kind)
        assert checkpoint.name == "10"
        corrupt(checkpoint)
    cli.main([*command, "--workdir=run"])
    assert "is corrupt" in caplog.text
    assert_same_run(run, reference_run)


def test_resume_after_full_disk_matches_uninterrupted_run(command, reference_run, monkeypatch):
    save = ocp.Checkpointer.save

    def save_or_raise_enospc(self, path, *arguments, **options):
        if path.parts[-2:] == ("latest", "10"):
            path.with_suffix(".orbax-checkpoint-tmp").mkdir()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(self, path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(ocp.Checkpointer, "save", save_or_raise_enospc)
        assert "the disk is full" in get_exit_message(*command, "--workdir=run")
    cli.main([*command, "--workdir=run"])
    assert {path.name for path in Path("run/checkpoints/latest").iterdir()} == {"5", "10"}
    assert_same_run(Path("run"), reference_run)


def test_ablation_trains_each_variant_with_each_seed(command):
    cli.main(replace_flags(command, "--mode=ablate", "--config.train.epochs=1", "--output=study"))
    table = read_rows(Path("study/comparison.csv"))
    assert [(row["name"], row["runs"]) for row in table[::3]] == [("Base", "2"), ("Full", "2")]
    config = Run(Path("study/base_aeam/seed43")).read_config()
    assert (config.seed, config.model.aeam, config.model.inception) == (43, True, False)
    assert "not the seeds or folds of one method" in get_exit_message("--mode=compare", "--input=study")
