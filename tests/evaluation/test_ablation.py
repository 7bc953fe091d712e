"""The variant configs of an ablation, which are all checked before the first one trains."""

import shutil
from pathlib import Path

import pytest
from ml_collections import ConfigDict

import mcan_jax
from mcan_jax import UserError
from mcan_jax.api import ablation as ablation_api
from mcan_jax.evaluation.ablation import PAPER_VARIANTS, get_paper_variants, plan_ablation
from mcan_jax.models.mcan import MCAN

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(ablation_api, "run_training", lambda *_, **__: pytest.fail("A variant was trained."))


def test_lcaunet_variants_need_no_pidinet_field():
    config = mcan_jax.get_config("mcan:synthetic_small", {"model.name": "lcaunet", "data.image_size": 224})
    runs = plan_ablation(config, get_paper_variants(config), Path("study"), seed_count=2)
    assert [run.variant for run in runs] == [*reversed(PAPER_VARIANTS["lcaunet"])] * 2
    assert not any(run.config.pretrained for run in runs)
    assert not runs[-1].config.model.edge_encoder and runs[-1].workdir == Path("study/base/seed43")


@pytest.mark.slow
def test_settings_of_removed_modules_are_dropped():
    config = mcan_jax.get_config("lcaunet", {"pretrained.pidinet": "table5_pidinet.pth"})
    with config.unlocked():
        config.train.rate_factors = ConfigDict({"swin": 0.2, "edge_encoder": 0.1})
    full, *_, base = (
        run.config for run in plan_ablation(config, get_paper_variants(config), Path("study"), seed_count=1)
    )
    assert full.pretrained.pidinet and full.train.rate_factors.to_dict() == {"swin": 0.2, "edge_encoder": 0.1}
    assert not base.pretrained.pidinet and base.train.rate_factors.to_dict() == {"swin": 0.2}


def test_invalid_variant_config_is_rejected_before_training(forbid_training, monkeypatch):
    def check_size(self, height, width):
        if not self.aeam and not self.inception:
            raise UserError("invalid size")

    monkeypatch.setattr(MCAN, "check_size", check_size)
    with pytest.raises(UserError, match="invalid size"):
        mcan_jax.ablate(mcan_jax.get_config("mcan:synthetic_small"))


def test_conflicting_variant_run_is_rejected_before_training(forbid_training):
    Path("study/base").mkdir(parents=True)
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/run_format_2.zip", "study/base/seed43")
    with pytest.raises(UserError, match="base/seed43 has a run with another config"):
        mcan_jax.ablate(mcan_jax.get_config("mcan:synthetic_small"), output="study")
    with pytest.raises(UserError, match="seeds must be at least 1"):
        mcan_jax.ablate(mcan_jax.get_config("mcan:synthetic_small"), seeds=0)


def test_variant_gets_the_defaults_of_its_own_settings():
    config = mcan_jax.get_config("mcan", {"train.optimizer": "optax:sgd"})
    variants = {"SGD": {}, "AdamW": {"train.optimizer": "optax:adamw"}}
    adamw, sgd = (run.config for run in plan_ablation(config, variants, Path("study"), seed_count=1))
    assert (adamw.train.weight_decay, sgd.train.weight_decay) == (0.05, 0)


def test_variant_with_another_model_keeps_the_shared_model_settings():
    config = mcan_jax.get_config("unet", {"model.width": 8, "model.dtype": "bfloat16"})
    variants = {
        "Gated": {"model.name": "attention_unet"},
        "MCAN": {"model.name": "mcan", "model.dtype": "float32"},
    }
    mcan, gated = (run.config.model for run in plan_ablation(config, variants, Path("study"), seed_count=1))
    assert (gated.name, gated.width, gated.dtype, mcan.dtype) == ("attention_unet", 8, "bfloat16", "float32")


def test_missing_teacher_of_a_variant_is_rejected_before_training(forbid_training):
    with pytest.raises(UserError, match="There is no model at"):
        mcan_jax.ablate(mcan_jax.get_config("mcan"), {"Distilled": {"train.teacher": "typo"}, "Base": {}})
