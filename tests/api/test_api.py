"""The Python API, with a user's own model, loss and augmentation."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mcan_jax
from mcan_jax import UserError, cli, user_code
from mcan_jax.config import loading
from mcan_jax.data import batches
from mcan_jax.storage.sources import read_model
from tests.helpers import sources, user_models
from tests.helpers.arrays import assert_close
from tests.helpers.commands import get_exit_message
from tests.helpers.toy_main import signal_at_step

pytestmark = pytest.mark.usefixtures("in_process")
ROOT = Path(__file__).parents[2]
FIELDS = {
    "data.image_size": 32,
    "model.name": user_models.BatchNormModel,
    "train.batch_size": 4,
    "train.epochs": 3,
    "train.learning_rate": 0.05,
}
MODULE_SOURCE = """
import flax.linen as nn
open("imported", "w").close()
GAIN = 2

class Settings:
    def __init__(self, offset):
        self.offset = offset

SETTINGS = Settings(offset=1)

class Block(nn.Module):
    _POWER = 1

    @nn.compact
    def __call__(self, x):
        return GAIN * nn.Dense(1)(x) ** self._POWER + SETTINGS.offset / x.size

class Net(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, images, train):
        return Block()(images)

def loss(logits, masks):
    return ((logits - masks) ** 2).mean()
"""


def make_config(source, **overrides):
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    return mcan_jax.get_config("mcan:folder", FIELDS | {"data.source": source} | overrides)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return sources.write_split_source(tmp_path_factory.mktemp("data"), train=24)


@pytest.fixture
def run(source):
    return mcan_jax.train(make_config(source), workdir="run")


@pytest.fixture
def write_module(monkeypatch, tmp_path):
    """Writes my_nets.py, and resets the import state to that of a new process."""

    def write_source(text):
        Path("my_nets.py").write_text(text)
        sys.modules.pop("my_nets", None)
        importlib.invalidate_caches()
        Path("imported").unlink(missing_ok=True)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    yield write_source
    sys.modules.pop("my_nets", None)


def test_flax_module_trains_resumes_exactly_evaluates_predicts_and_exports(source, run, monkeypatch):
    config = make_config(source)
    assert [row["epoch"] for row in run.history] == [1, 2, 3]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "iterate_training_batches", signal_at_step(8))
        mcan_jax.train(config, workdir="interrupted")
    assert_close(
        mcan_jax.train(config, workdir="interrupted").load_best_model().variables,
        run.load_best_model().variables,
        0,
    )
    assert np.abs(run.load_best_model().variables["batch_stats"]["BatchNorm_0"]["mean"]).max() > 0

    scores = mcan_jax.evaluate(run, config, split="test")
    assert scores.per_image["iou"] > 0.6 and scores.count == len(scores.images) == 5
    assert scores.model["macs"] == 16 * 16 * 27 * 4 + 32 * 32 * 4
    assert scores.folder.parent == Path("run/eval") and "<table>" in scores._repr_html_()

    path = mcan_jax.export(run, "model.safetensors")
    exported_scores = mcan_jax.evaluate(path, config)
    assert exported_scores.per_image == scores.per_image
    comparison = mcan_jax.compare({"<a>": scores, "b": exported_scores})
    assert comparison.rows[1]["iou_difference"] == 0 and "&lt;a&gt;" in comparison._repr_html_()
    image, mask = sources.make_pair(500)
    assert (mcan_jax.load(run).predict(image).mask == np.asarray(mask)).mean() > 0.9


def test_user_loss_and_augmentation_are_applied(source, run):
    def get_first_loss(**overrides):
        return mcan_jax.train(make_config(source, **overrides)).history[0]["loss"]

    assert get_first_loss(augment__extra=user_models.identity_augmentation) == run.history[0]["loss"]
    assert get_first_loss(augment__extra="tests.helpers.user_models:add_noise") != run.history[0]["loss"]
    assert get_first_loss(train__loss=user_models.compute_focal_loss) < run.history[0]["loss"] / 2


def test_stored_code_requires_trust_and_edits_are_detected(source, write_module, caplog):
    write_module(MODULE_SOURCE)
    user_fields = {"model__name": "my_nets:Net", "train__loss": "my_nets:loss", "train__epochs": 1}
    mcan_jax.export(mcan_jax.train(make_config(source, **user_fields), workdir="run"), "model.safetensors")

    write_module(MODULE_SOURCE)
    data = ["--config=mcan:folder", f"--config.data.source={source}"]
    for command in (
        ["--workdir=run"],
        ["--workdir=run", "--mode=eval"],
        [*data, "--mode=eval", "--model=model.safetensors"],
        [*data, "--config.train.init_from=run"],
        [*data, "--config.train.teacher=model.safetensors"],
        ["--mode=predict", "--model=run", f"--input={source / 'test/images'}"],
        ["--mode=export", "--model=run", "--output=model.onnx"],
    ):
        assert "--trust-model-code" in get_exit_message(*command)
    assert not Path("imported").exists()
    cli.main(["--workdir=run", "--trust-model-code"])

    write_module(MODULE_SOURCE.replace("(logits - masks) ** 2", "(logits - masks) ** 4"))
    for call in (lambda config: mcan_jax.train(config, "run"), lambda config: mcan_jax.evaluate("run", config)):
        with pytest.raises(UserError, match="my_nets:loss has changed"):
            call(make_config(source, **user_fields))
    write_module(MODULE_SOURCE.replace("GAIN = 2", "GAIN = -2"))
    with pytest.raises(UserError, match="my_nets:Net has changed"):
        mcan_jax.evaluate("model.safetensors", make_config(source, **user_fields))
    mcan_jax.load("model.safetensors", trust_model_code=True)
    assert "old weights with the new code" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "changes_digest"),
    [
        ("GAIN = 2", "# A comment.\nGAIN = 2\nclass Other(nn.Module): pass", False),
        ("** 2", "** 4", False),
        ("GAIN * nn", "GAIN + nn", True),
        ("nn.Dense(1)", "nn.Dense(1, use_bias=False)", True),
        ("width: int = 3", "width: int = 4", True),
        ("offset=1", "offset=2", True),
        ("_POWER = 1", "_POWER = 2", True),
        ("GAIN = 2", "GAIN = 2\nsize = 7", False),
    ],
)
def test_code_digest_depends_only_on_referenced_definitions(write_module, old, new, changes_digest):
    write_module(MODULE_SOURCE)
    before = user_code.compute_code_digest("my_nets:Net")
    write_module(MODULE_SOURCE.replace(old, new))
    assert (user_code.compute_code_digest("my_nets:Net") != before) == changes_digest


def test_code_digest_of_an_nnx_model_covers_its_constructor(write_module):
    text = Path(ROOT, "tests/helpers/nnx_models.py").read_text()
    digests = []
    for edited in (text, text.replace("It has", "It contains"), text.replace("Dropout(0.1", "Dropout(0.2")):
        write_module(edited)
        digests.append(user_code.compute_code_digest("my_nets:NnxModel"))
    assert digests[0] == digests[1] != digests[2]


def test_invalid_model_raises_user_error(source):
    with pytest.raises(UserError, match="one logit per pixel"):
        mcan_jax.train(make_config(source, model__name=user_models.TwoChannelModel))
    for name, message in (
        ("json:loads", "is not a model"),
        ("nowhere:Net", "could not be loaded"),
        ("net", "one of"),
    ):
        with pytest.raises(UserError, match=message):
            make_config(source, model__name=name)


def test_fine_tuning_keeps_initial_weights_unless_validation_improves(source, run, caplog):
    diverging = {
        "train__loss": user_models.compute_inverted_loss,
        "train__learning_rate": 1.0,
        "train__epochs": 1,
    }
    config = make_config(source, train__init_from=run, **diverging)
    tuned = mcan_jax.train(config, workdir="tuned")
    start, end = tuned.history
    assert (start["epoch"], start["loss"]) == (0, None) and start["val_iou"] > end["val_iou"]
    assert_close(tuned.load_best_model().variables, run.load_best_model().variables, 0)
    assert "No epoch beat" in caplog.text and "initial weights" in str(mcan_jax.evaluate(tuned))
    assert mcan_jax.train(config, workdir="tuned").history == [start, end]


def test_run_selects_confidence_threshold_unless_configured(source):
    def compute_flagged_fraction(run):
        predictor = mcan_jax.load(run)
        return np.mean([predictor.predict(path).review for path in source.glob("train/images/*")])

    configured = make_config(source)
    configured.predict.review_below = 0.999
    assert compute_flagged_fraction(mcan_jax.train(configured, workdir="given")) == 1
    assert compute_flagged_fraction(mcan_jax.train(make_config(source), workdir="own")) < 0.3


def test_student_follows_teacher_and_resumes_without_it(source, run, monkeypatch):
    mcan_jax.export(run, "empty_masks.safetensors", overrides={"predict.level": 5, "predict.threshold": 1})
    distillation = {
        "train__teacher": "empty_masks.safetensors",
        "train__teacher_share": 1,
        "train__keep": "last",
    }
    config = make_config(source, data__image_size=64, **distillation)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batches, "iterate_training_batches", signal_at_step(2))
        mcan_jax.train(config, workdir="student")
    Path("empty_masks.safetensors").unlink()
    student = mcan_jax.train(config, workdir="student")
    assert student.history[-1]["val_iou"] < 0.1 < run.history[-1]["val_iou"]
    assert "empty_masks" not in json.dumps(student.load_best_model().get_metadata())
    assert "Validation loss by epoch" in (mcan_jax.evaluate(student).folder / "report.html").read_text()


def test_calibration_corrects_level_and_records_its_images(source, run):
    mcan_jax.export(run, "wide.safetensors", overrides={"predict.level": -3})
    config = make_config(sources.write_flat_source(Path("other"), range(300, 310)))
    before = mcan_jax.evaluate("wide.safetensors", config, split="all")
    result = mcan_jax.calibrate("wide.safetensors", config, "fitted.safetensors")
    after = mcan_jax.evaluate("fitted.safetensors", config, split="all")
    assert result.count == 8 and read_model(result.path).config.predict.level == result.level > -3
    assert after.per_image["iou"] > before.per_image["iou"] and len(after.validation_overlap) == 8
    assert before.area_bias["median"] > abs(after.area_bias["median"]) and before.area_bias["too_wide"] == 1

    fine_tuning_config = make_config(source, train__init_from="wide.safetensors", train__epochs=1)
    for _ in range(2):
        assert mcan_jax.train(fine_tuning_config, workdir="tuned").load_best_model().config.predict.level == -3


def test_documented_example_runs_logs_progress_and_keeps_process_state():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-network.md").read_text(), re.DOTALL)
    modules = [block for block in blocks if block.startswith("# my_nets.py")]
    Path("my_nets.py").write_text("\n".join(modules))
    state = (
        "(dict(os.environ), list(sys.path), logging.root.handlers[:], logging.getLogger('mcan_jax').level, "
        "signal.getsignal(signal.SIGINT), dict(jax.config.values), gc.get_threshold())"
    )
    program = [
        "import gc, logging, os, signal, sys, jax, mcan_jax; mcan_jax.train, mcan_jax.evaluate",
        f"before = {state}",
        *(block for block in blocks if block not in modules),
        f"assert not (changes := [pair for pair in zip(before, {state}) if pair[0] != pair[1]]), changes",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        [sys.executable, "-c", "\n".join(program)], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "Epoch 3 of 3" in process.stderr and "| Tiny |" in process.stdout and "132,689" in process.stdout


def test_unusable_gpu_warning_names_remedy():
    program = (
        "import logging; from mcan_jax.runtime import settings; settings.configure();"
        "from jax._src import hardware_utils; hardware_utils.has_visible_nvidia_gpu = lambda: True;"
        "import jax; jax.devices()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert 'pip install ".[cuda]"' in process.stderr


def test_version_flag_and_repeated_override(capsys):
    assert (
        get_exit_message("--version") == 0 and capsys.readouterr().out == f"mcan-jax {mcan_jax.__version__}\n"
    )
    assert get_exit_message("--config=mcan", "--config.seed=1", "--config.seed", "2") == 2
    assert "--config.seed is given more than once" in capsys.readouterr().err


def test_results_name_checkpoint_that_train_keep_selects(source, run):
    last_run = mcan_jax.train(make_config(source, train__keep="last"), workdir="last")
    best_epoch = max(run.history, key=lambda row: row["val_iou"])["epoch"]
    for model, keep, epoch in ((run, "best", best_epoch), (last_run, "last", 3)):
        result = mcan_jax.evaluate(model)
        assert result.model["keep"] == keep
        for text in (str(result), result._repr_html_(), (result.folder / "report.html").read_text()):
            assert re.findall(r"(\w+) checkpoint, from epoch (\d+)", text) == [(keep, str(epoch))]


def test_each_call_validates_its_config_once(source, monkeypatch):
    config, validated = make_config(source), []
    monkeypatch.setattr(loading, "validate_config", validated.append)
    mcan_jax.prepare(config)
    run = mcan_jax.train(config)
    mcan_jax.evaluate(run, config)
    mcan_jax.evaluate(run)
    mcan_jax.calibrate(run, config, "calibrated.safetensors")
    assert len(validated) == 5
