"""Training with other models, optimizers and initial weights, early stopping, and a user's ablation."""

import logging
from pathlib import Path

import numpy as np
import pytest

import mcan_jax
from mcan_jax import UserError, cli
from mcan_jax.config.loading import resolve_config
from mcan_jax.data import batches
from mcan_jax.inference.onnx_engine import OnnxEngine
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.storage.run import Run
from mcan_jax.storage.sources import read_model
from mcan_jax.training import planning
from mcan_jax.training.initialization import create_initial_variables
from mcan_jax.training.partial_loading import load_matching_variables
from tests.helpers import sources, user_models
from tests.helpers.arrays import assert_close
from tests.helpers.commands import get_exit_message, read_rows
from tests.helpers.toy_main import signal_at_step

pytestmark = pytest.mark.usefixtures("in_process")
FIELDS = {
    "data.image_size": 32,
    "model.name": "tests.helpers.user_models:BatchNormModel",
    "train.batch_size": 4,
    "train.epochs": 2,
    "train.learning_rate": 0.05,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return sources.write_split_source(tmp_path_factory.mktemp("data"), train=24)


@pytest.fixture
def make_config(source):
    return lambda overrides: mcan_jax.get_config("mcan:folder", FIELDS | {"data.source": source} | overrides)


@pytest.fixture
def train_and_check_resuming(monkeypatch):
    def train_twice(config):
        run = mcan_jax.train(config, workdir="run")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(batches, "iterate_training_batches", signal_at_step(8))
            mcan_jax.train(config, workdir="interrupted")
        resumed = mcan_jax.train(config, workdir="interrupted")
        assert [row["loss"] for row in resumed.history] == [row["loss"] for row in run.history]
        assert_close(resumed.load_best_model().variables, run.load_best_model().variables, 0)
        assert run.history[1]["loss"] < run.history[0]["loss"]
        return run

    return train_twice


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scsonet", "malunet", "ege_unet"])
def test_lightweight_model_trains_resumes_exactly_and_predicts_with_onnx_runtime(
    make_config, train_and_check_resuming, name
):
    run = train_and_check_resuming(make_config({"model.name": name, "train.learning_rate": 0.004}))
    path = mcan_jax.export(run, "model.safetensors")
    assert read_model(path).graphs and isinstance(Segmenter(read_model(path))._engine, OnnxEngine)
    image, _ = sources.make_pair(500)
    actual, expected = (mcan_jax.load(model).predict(image).probability for model in (path, run))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("error:Found unknown module paths")
def test_nnx_model_trains_resumes_exactly_and_exports(make_config, train_and_check_resuming):
    config = make_config({"model.name": "tests.helpers.nnx_models:NnxModel", "model.width": 6})
    run = train_and_check_resuming(config)
    variables = run.load_best_model().variables
    assert variables["params"]["convs"]["1"]["kernel"].shape == (3, 3, 6, 6)
    assert np.abs(variables["batch_stats"]["norm"]["mean"]).max() > 0
    scores = mcan_jax.evaluate(mcan_jax.export(run, "model.safetensors"), config, split="val")
    assert scores.per_image["iou"] == pytest.approx(max(row["val_iou"] for row in run.history))
    assert scores.per_image["iou"] > 0.6 and scores.model["macs"] == 32 * 32 * (27 * 6 + 54 * 6 + 6)
    with pytest.raises(UserError, match="a default for each other parameter"):
        make_config({"model.name": "tests.helpers.nnx_models:NnxModelWithoutDefault"})


def test_deep_supervision_adds_the_weighted_loss_of_each_auxiliary_output(make_config):
    def train_with_weight(weight):
        overrides = {"model.name": user_models.DeepSupervisionModel, "model.auxiliary_weight": weight}
        return mcan_jax.train(make_config(overrides | {"train.learning_rate": 1e-9, "train.epochs": 1}))

    none, half, full = (train_with_weight(weight).history[0]["loss"] for weight in (0, 0.5, 1))
    assert half - none == pytest.approx(full - half, rel=1e-4) and half > none + 0.2


@pytest.mark.parametrize("optimizer", ["optax.contrib:muon", user_models.create_momentum_optimizer])
def test_other_optimizer_resumes_exactly_and_its_model_needs_no_trust(
    make_config, train_and_check_resuming, optimizer
):
    run = train_and_check_resuming(make_config({"train.optimizer": optimizer}))
    assert list(run.load_best_model().code) == [FIELDS["model.name"]]
    command = ["--workdir=run", f"--config.model.name={FIELDS['model.name']}"]
    if callable(optimizer):
        assert "create_momentum_optimizer, and importing it would run" in get_exit_message(*command)
    else:
        cli.main(command)


def test_invalid_optimizer_is_rejected_with_the_config(make_config):
    for name, message in (
        ("lion", "such as optax:lion"),
        ("optax:unknown", "could not be loaded"),
        ("optax:lbfgs", "needs only the gradients"),
        ("optax:noisy_sgd", "a checkpoint cannot store"),
        ("optax:polyak_sgd", "must take learning_rate"),
    ):
        with pytest.raises(UserError, match=message):
            make_config({"train.optimizer": name})


def test_recipe_weight_decay_is_not_applied_as_an_l2_penalty(make_config):
    assert make_config({"train.optimizer": "optax:lion"}).train.weight_decay == 0.05
    assert make_config({"train.optimizer": "optax:sgd"}).train.weight_decay == 0
    assert make_config({"train.optimizer": "optax:sgd", "train.weight_decay": 0.05}).train.weight_decay == 0.05


def test_assignment_over_a_derived_default_survives_repeated_resolving(make_config):
    config = make_config({"train.optimizer": "optax:sgd"})
    config.train.weight_decay = 0.05
    assert resolve_config(resolve_config(config)).train.weight_decay == 0.05


def test_scsonet_rejects_a_micro_batch_of_one_image(make_config):
    config = make_config({"model.name": "scsonet", "train.micro_batch_size": 1})
    with pytest.raises(UserError, match="micro-batches of 2 or more"):
        planning.create_micro_batch_plan(
            config, planning.create_step_spec(config, steps_per_epoch=1), {"batch_stats": {}}
        )


def test_early_stopping_ends_a_stalled_run_until_the_limit_is_raised(make_config, caplog):
    def train_with_limit(epoch_count):
        overrides = {"model.name": user_models.DeepSupervisionModel, "train.learning_rate": 1e-12}
        overrides |= {"train.epochs": 9, "train.early_stopping_patience": epoch_count}
        return [row["epoch"] for row in mcan_jax.train(make_config(overrides), workdir="run").history]

    caplog.set_level(logging.INFO)
    assert train_with_limit(2) == train_with_limit(2) == [1, 2, 3]
    assert "Stopped early, after epoch 3" in caplog.text
    assert train_with_limit(3) == [1, 2, 3, 4]


def test_partial_loading_copies_matching_weights_and_lists_the_others(caplog):
    overrides = {"train.init_from": "bundled", "model.skip_block": user_models.GateBlock}
    with pytest.raises(UserError, match="init_partial=true"):
        mcan_jax.train(mcan_jax.get_config("mcan", overrides))

    caplog.set_level(logging.INFO)
    config = mcan_jax.get_config("mcan", overrides | {"train.init_partial": True, "model.dynamic_kernels": 3})
    initial_model = read_model("bundled")
    params = create_initial_variables(config, initial_model)["params"]
    assert_close(params["encoder_6"], initial_model.variables["params"]["encoder_6"], 0)
    assert list(params["bridge_1"]) == ["Dense_0"] and len(params["encoder_1"]["kernels"]) == 3
    assert "params/bridge_1/Dense_0: not in train.init_from" in caplog.text
    assert "params/bridge_1/spatial: not in this model" in caplog.text
    assert "params/encoder_1/kernels: [2, 3, 3, 3, 8] there and [3, 3, 3, 3, 8] here" in caplog.text
    assert "encoder_6" not in caplog.text and config.train.learning_rate == 4e-3


def test_partial_loading_leaves_out_a_skipped_module():
    target, source = (
        {"params": {"encoder": {"bias": values}, "head": {"bias": values}}} for values in np.eye(2)
    )
    expected = {"params": {"encoder": target["params"]["encoder"], "head": source["params"]["head"]}}
    assert_close(load_matching_variables(target, source, ["encoder"]), expected, 0)


def test_partially_loaded_run_keeps_the_leak_record_and_has_no_epoch_0(make_config):
    first = mcan_jax.train(make_config({}), workdir="first")
    overrides = {"train.init_from": "first", "train.init_partial": True}
    second = mcan_jax.train(make_config(overrides | {"model.width": 5}), workdir="second")
    assert second.history[0]["epoch"] == 1
    assert len(second.load_best_model().training) == len(first.load_best_model().training) + 1
    with pytest.raises(UserError, match=r"No weight of train\.init_from matches"):
        mcan_jax.train(make_config(overrides | {"model.name": user_models.ClickModel}))


def test_ablation_trains_and_compares_named_variants(source):
    flags = [f"--config.{name}={value}" for name, value in (FIELDS | {"data.source": source}).items()]
    command = ["--mode=ablate", "--config=mcan:folder", *flags, "--seeds=1", "--output=study", "--variant=Base"]
    cli.main([*command, "--variant", "Wide + Dice: model.width=5 train.loss=dice"])
    assert [row["name"] for row in read_rows(Path("study/comparison.csv"))] == ["Base", "Wide + Dice"]
    config = Run(Path("study/wide_dice/seed42")).read_config()
    assert (config.model.width, config.train.loss) == (5, "dice")
    assert "two or more variants" in get_exit_message(*command)
    assert "Rename 'base'" in get_exit_message(*command, "--variant=base")
    assert "Variant Typo: The config has no field" in get_exit_message(*command, "--variant=Typo:model.wide=1")
    assert get_exit_message(*command, "--variant=model.width=5") == 2
