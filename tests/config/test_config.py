import copy
import shutil
from pathlib import Path

import pytest

from lesion_io.errors import UserError
from mcan_jax import cli
from mcan_jax.config import fields, loading
from mcan_jax.config.building import build_model


def get_run_name(specification, **overrides):
    return loading.get_run_name(
        loading.load_config(specification, {name.replace("__", "."): text for name, text in overrides.items()})
    )


@pytest.mark.parametrize("name", sorted(path.stem for path in loading.BUILT_IN_CONFIG_DIRECTORY.glob("*.py")))
def test_built_in_configs_are_locked_and_equal_their_files(name):
    config = loading.load_config(f"{name}:isic2017", {})
    assert config == loading.load_config(f"{loading.BUILT_IN_CONFIG_DIRECTORY / name}.py:isic2017", {})
    with pytest.raises(AttributeError):
        config.train.epoch = 1


def test_lcaunet_paper_uses_gray_world_only_for_isic_2017_and_ph2():
    names = ("isic2017", "isic2017_paper", "ph2", "isic2018")
    balances = [loading.load_config(f"lcaunet_paper:{data}", {}).preprocess.balance for data in names]
    assert balances == ["grey_world", "grey_world", "grey_world", "none"]


def test_overrides_are_parsed_as_field_types():
    overrides = {"model.pgmf": "False", "model.depths": "1,1,2,1", "train.rate_factors.swin": "1e-1"}
    config = loading.load_config("lcaunet", overrides)
    model = build_model(config)
    assert (model.pgmf, model.depths, model.dtype) == (False, (1, 1, 2, 1), "float32")
    assert config.train.rate_factors.swin == 0.1


def test_run_name_is_unique_per_command():
    assert (
        get_run_name("mcan") == get_run_name("mcan", seed="42", train__micro_batch_size="2") == "mcan-synthetic"
    )
    assert get_run_name("mcan:folder", data__source="a/data") == get_run_name(
        "mcan:folder", data__source="./a/data/"
    )
    assert get_run_name("mcan:folder", data__source="a/data") != get_run_name(
        "mcan:folder", data__source="b/data"
    )
    assert get_run_name("mcan", seed="1").startswith("mcan-synthetic-seed=1-")


@pytest.mark.parametrize(
    ("specification", "overrides", "message"),
    [
        ("vnet", {}, "one of: encoder_unet, lcaunet"),
        ("mcan:isic2019", {}, "Choose from: synthetic"),
        ("mcan:folder", {}, "--config.data.source"),
        ("mcan", {"data.source": "images"}, "mcan:folder"),
        ("mcan", {"train.epoch": "3"}, "Did you mean train.epochs"),
        ("mcan", {"train.epochs": "2.5"}, "an integer"),
        ("mcan", {"train.batch_size": "0"}, "1 or more"),
        ("mcan", {"train.learning_rate": "nan"}, "0 or more"),
        ("mcan", {"data.image_size": "100"}, "multiples of 32"),
        ("mcan", {"data.name": "ph2"}, "--config=mcan:ph2"),
        ("mcan", {"train.loss": "hinge"}, "one of: bce"),
        ("mcan", {"predict.level": "6"}, "from -5 to 5"),
        ("mcan", {"train.ema_decay": "1"}, "below 1"),
        ("mcan", {"train.rate_factors.head": "1"}, "no field"),
        ("lcaunet", {"train.rate_factors.swin": "-1"}, "0 or more"),
        ("lcaunet", {"data.image_size": "256"}, "224, 448"),
        ("encoder_unet", {"model.encoder": "resnet34"}, "one of: mobilenetv3_large, resnet18"),
        ("mobile_unet", {"model.encoder": "resnet18"}, "no field model.encoder"),
    ],
)
def test_invalid_config_raises_user_error(specification, overrides, message):
    with pytest.raises(UserError, match=message):
        loading.load_config(specification, overrides)


def test_run_name_is_stable_across_releases():
    assert (
        get_run_name("mcan:isic2017", train__epochs="20", train__init_from="bundled")
        == "mcan-isic2017-epochs=20-init_from=bundled-9a75b2"
    )


def test_config_file_of_0_2_0_loads_from_path_with_colon(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored/configs_0.2.0", tmp_path / "12:30")
    assert loading.load_config(f"{directory}/mcan.py", {}).data.name == "synthetic"
    config = loading.load_config(f"{directory}/lcaunet.py:ph2", {})
    assert (config.data.name, config.train.loss) == ("ph2", "bce_dice_edges")


def test_fine_tuning_defaults_apply_unless_overridden():
    def get_schedule(config):
        return config.train.epochs, config.train.learning_rate

    fine_tuning = {"train.init_from": "bundled"}
    assert get_schedule(loading.load_config("mcan:ph2", fine_tuning)) == (20, 5e-4)
    assert get_schedule(loading.load_config("mcan:ph2", fine_tuning | {"train.epochs": 240})) == (240, 5e-4)
    config = copy.deepcopy(loading.load_config("mcan:ph2", {}))
    config.train.init_from, config.train.learning_rate = "bundled", 1e-3
    assert get_schedule(loading.resolve_config(loading.resolve_config(config))) == (20, 1e-3)


@pytest.mark.parametrize(
    "path",
    sorted((Path(__file__).parents[1] / "stored/configs_0.3.0").glob("*.py")),
    ids=lambda path: path.stem,
)
def test_config_file_of_0_3_0_loads(path):
    config = loading.load_config(f"{path}:isic2017", {})
    assert config.data.name == "isic2017" and config.model.name in path.stem


def test_list_fields_prints_every_field_with_its_default_and_range(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--list-fields"])
    output = capsys.readouterr().out
    assert all(f"{name} = " in output for name in fields.flatten_config(fields.create_default_sections("mcan")))
    assert "predict.level = 0.0  (from -5 to 5)\n    The contour level" in output


def test_new_fields_are_recorded_only_when_set():
    default, changed = (loading.load_config("mcan", each) for each in ({}, {"train.ema_decay": 0.9}))
    assert "ema_decay" not in fields.get_recorded_fields(default, "train")
    assert fields.get_recorded_fields(changed, "train") == fields.get_recorded_fields(default, "train") | {
        "ema_decay": 0.9
    }
