"""Training on a review's masks, its verdict, and the choice of a model. test_review_page.py runs a real job."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mcan_jax
from mcan_jax import DataError
from mcan_jax.data.loading import prepare_dataset
from mcan_jax.prediction_store.bulk_prediction import predict_all
from mcan_jax.prediction_store.reviewed_pairs import list_reviewed_pairs
from mcan_jax.server.review import fine_tuning, fine_tuning_process
from mcan_jax.server.review.model_selector import ModelSelector
from mcan_jax.server.review.settings import ModelSpec
from mcan_jax.storage import model_file
from mcan_jax.training import initialization
from tests.helpers.fake_predictor import save_image
from tests.helpers.servers import SQUARE, create_predictor, read_saved_mask, run_review, wait_until

pytestmark = pytest.mark.usefixtures("in_process")


def test_prediction_directory_is_a_dataset_of_its_reviewed_masks(caplog):
    def prepare_predictions():
        return prepare_dataset(
            "folder", "predictions", 32, group_duplicates=False, list_reviewed_pairs=list_reviewed_pairs
        )

    for seed, name in enumerate(("a", "b", "c", "x/a", "edited", "missing")):
        save_image(f"images/{name}.png", seed)
    predict_all(create_predictor(), [Path("images")], Path("predictions"), save="overlays").check()
    with pytest.raises(DataError, match="reviewed"):
        prepare_predictions()
    with run_review("images") as client:
        images = client.get_images()
        client.post_edit(images["x/a"], "correct", shapes=[SQUARE])
        for name in ("a", "missing"):
            client.post_edit(images[name], "accept")
    Image.fromarray(np.roll(read_saved_mask("edited"), 5)).save("predictions/edited_segmentation.png")
    Path("images/missing.png").unlink()

    dataset = prepare_predictions()
    assert sorted(example["id"].decode() for example in dataset.get_split("all")) == ["a", "edited", "x/a"]
    assert dataset.get_model_labeled_ids("all") == ["a"]
    assert "missing.png" in caplog.text


def test_job_requires_reviewed_images_can_be_stopped_and_reports_a_crash(monkeypatch):
    for seed in range(11):
        save_image(f"images/{seed}.png", seed)
    monkeypatch.setattr(fine_tuning, "SUBPROCESS_CODE", "import sys; sys.stdin.read()")
    with run_review("images") as client:
        assert "at least 10" in client.post("/api/fine-tuning/start").json()["detail"]
        assert (
            "does not exist"
            in client.post("/api/models/activate", json={"id": "a.safetensors"}).json()["detail"]
        )
        for image in client.get_images().values():
            client.post_edit(image, "accept")
        assert client.post("/api/fine-tuning/start").ok
        assert len(list(Path("predictions/.mcan/fine-tuning/scratch/reviewed/masks").iterdir())) == 11
        assert "already" in client.post("/api/fine-tuning/start").json()["detail"]
        client.post("/api/fine-tuning/stop")
        assert client.get_state()["fineTuning"]["stage"] == "none"

        monkeypatch.setattr(fine_tuning, "SUBPROCESS_CODE", "input(); 1 / 0")
        client.post("/api/fine-tuning/start")
        assert "log.txt" in wait_until(lambda: client.get_state()["fineTuning"].get("error"))


@pytest.mark.parametrize(
    ("recipe", "image_count", "batch_size"), [("mobile_unet", 10, 2), ("mobile_unet", 200, 16), ("mcan", 20, 4)]
)
def test_config_inherits_the_models_fields_and_scales_the_batch_size(recipe, image_count, batch_size):
    initial_config = mcan_jax.get_config(recipe, {"data.image_size": 64, "predict.threshold": 0.4})
    model = model_file.TrainedModel.from_config(initial_config, {"params": {"weight": np.zeros(1)}})
    model_file.write_model_file(model, Path("initial.safetensors"))
    Path("images").mkdir()
    spec = ModelSpec("initial.safetensors", {})
    config = fine_tuning_process.create_config(spec, Path("images"), image_count=image_count)
    initialization.check_initial_model(config, model)
    assert (config.train.batch_size, config.data.image_size, config.predict.threshold) == (batch_size, 64, 0.4)
    assert config.train.epochs == 20 and config.train.keep == "best"


def test_config_keeps_the_default_models_click_layers():
    Path("images").mkdir()
    config = fine_tuning_process.create_config(ModelSpec("bundled-large", {}), Path("images"), image_count=30)
    assert config.model.clicks and config.train.init_from == "bundled-large"


def compare_differences(differences, leaked_ids=()):
    ious_after = {str(index): 0.5 + difference for index, difference in enumerate(differences)}
    statuses, ious_before = dict.fromkeys(ious_after, "corrected"), dict.fromkeys(ious_after, 0.5)
    return fine_tuning_process.compare_models(
        "bundled", statuses, ious_before, ious_after, leaked_ids=leaked_ids
    )


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([], "too_few_images"),
        ([0.3] * 5, "too_few_images"),
        ([0.1] * 6, "better"),
        ([-0.1] * 6, "worse"),
        ([0] * 20, "inconclusive"),
        ([0.5] + [-0.01] * 7, "inconclusive"),  # One image does not decide.
        ([0.3] * 10 + [-0.01] * 60, "better"),  # A signed-rank test would call this worse.
    ],
)
def test_verdict_follows_the_paired_differences(differences, verdict):
    assert compare_differences(differences).verdict == verdict


def test_verdict_is_rarely_given_for_noise():
    samples = np.random.default_rng(0).standard_t(3, (200, 8)) / 50
    verdicts = [compare_differences(sample).verdict for sample in samples]
    assert verdicts.count("inconclusive") >= 0.92 * len(verdicts)


def test_leaked_images_are_not_scored():
    result = compare_differences([0.4, 0.1, 0.1, 0.1, 0.1, 0.1], leaked_ids={"0"})
    assert (result.verdict, result.excluded_count) == ("too_few_images", 1)
    assert result.mean_difference == pytest.approx(0.1)


def get_active_spec(**flags):
    """Starts a review with `flags`, and returns the source and the overrides of its active model."""
    with run_review(**flags) as client:
        catalog = client.get("/api/models").json()
    (model,) = (model for model in catalog["models"] if model["id"] == catalog["activeId"])
    return model["source"], model["overrides"]


def choose_model(model_id, **flags):
    with run_review(**flags) as client:
        assert client.post("/api/models/activate", json={"id": model_id}).ok


@pytest.mark.parametrize("flags", [{"model": "hf://owner/name@v1"}, {"overrides": {"predict.level": 1}}])
def test_choice_supersedes_only_the_unchanged_command(flags):
    command_spec = flags.get("model", "bundled"), flags.get("overrides", {})
    choose_model("bundled", **flags)
    assert get_active_spec(**flags) == get_active_spec(**flags) == get_active_spec() == ("bundled", {})
    assert get_active_spec(**flags) == command_spec
    choose_model("command", **flags)
    assert get_active_spec() == command_spec
    assert get_active_spec(model="bundled-large") == ("bundled-large", {})


def test_missing_choice_falls_back_to_the_default_model(caplog):
    Path("own.safetensors").touch()
    choose_model("command", model="own.safetensors")
    assert get_active_spec() == (str(Path("own.safetensors").resolve()), {})
    Path("own.safetensors").unlink()
    assert get_active_spec() == ("bundled-large", {}) and "missing" in caplog.text


def test_stored_settings_cannot_grant_trust_and_corrupt_ones_are_named():
    path = Path("predictions/.mcan/review.json")
    path.parent.mkdir(parents=True)
    command = {"source": "hf://owner/name", "overrides": {}, "trust_model_code": True}
    path.write_text(json.dumps({"model": "command", "command": command}))
    selector = ModelSelector(Path("predictions"), None, {}, trust_model_code=False)
    assert selector.active_spec == ModelSpec("hf://owner/name", {}, trust_model_code=False)
    path.write_text("[]")
    with pytest.raises(mcan_jax.UserError, match=r"review\.json is corrupt"):
        get_active_spec()
