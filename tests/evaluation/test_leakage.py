"""Leak detection in evaluations, and the reporting of incomplete checks."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mcan_jax
from benchmarks import leaks
from lesion_io import tables
from lesion_io.duplicates import matching
from lesion_io.masks.binary_masks import decode_stored_mask
from mcan_jax.data import duplicates
from mcan_jax.data.loading import prepare_dataset
from mcan_jax.evaluation import leakage, scoring
from mcan_jax.evaluation.mask_sources import PredictedMask
from mcan_jax.evaluation.summary import PER_IMAGE_FILE, summarize_scores, write_results
from mcan_jax.report.summary_text import describe_leakage

pytestmark = pytest.mark.usefixtures("in_process")


class GroundTruthMaskSource:
    batch_size = 4

    def __call__(self, batch):
        pairs = zip(batch.native_masks, batch.masks, strict=True)
        return [PredictedMask(decode_stored_mask(native), resized > 0) for native, resized in pairs]


def make_image(number):
    noise = np.random.default_rng(number).integers(60, 200, (24, 32, 3), np.uint8)
    return Image.fromarray(noise).resize((128, 96), Image.Resampling.BICUBIC)


def create_dataset(name, **splits):
    for split, images in splits.items():
        for id, image in images.items():
            mask = Image.new("L", image.size)
            mask.paste(255, (20, 20, 60, 60))
            for kind, content in (("images", image), ("masks", mask)):
                Path(name, split, kind).mkdir(parents=True, exist_ok=True)
                content.save(Path(name, split, kind, f"{id}.png"))
    return prepare_dataset("folder", name, 96)


def make_training_record(dataset, *keys):
    record = json.loads(json.dumps(duplicates.create_leak_record(dataset)))
    return {"data": {"title": dataset.title, "digest": dataset.digest}} | {
        key: record[key] for key in keys or record
    }


def evaluate_leakage(dataset, *records, split="test"):
    scores = scoring.score_examples(GroundTruthMaskSource(), dataset.get_split(split), label="Scoring")
    result = leakage.find_leakage(records, dataset, split=split)
    summary = summarize_scores(scores, result, dataset, split=split)
    write_results(Path("out"), summary, scores, result)
    return summary, describe_leakage(summary)


@pytest.fixture
def first_dataset():
    return create_dataset("first", train={"a": make_image(0), "b": make_image(1)}, val={"c": make_image(2)})


@pytest.fixture
def scored_dataset():
    rng = np.random.default_rng(0)
    test = {
        "flipped": leaks.flip_image(make_image(0), rng),
        "cropped": leaks.crop_image(make_image(1), rng, kind="off centre"),
        "rotated": leaks.rotate_image(make_image(2), rng, corners="black"),
        "new": make_image(3),
    }
    return create_dataset("scored", test=test)


def test_training_and_validation_leaks_are_reported_separately(first_dataset, scored_dataset):
    summary, text = evaluate_leakage(scored_dataset, make_training_record(first_dataset))
    assert (summary["overlap"], summary["validation_overlap"]) == (["cropped", "flipped"], ["rotated"])
    assert (summary["without_overlap"]["count"], summary["without_either_overlap"]["count"]) == (2, 1)
    assert summary["overlap_is_complete"] and "Not checked" not in text and "other images of the same" in text
    assert "trained on 2 of these images" in text and "selected on 1 of these images (rotated)" in text
    rows = tables.read_csv(Path("out", PER_IMAGE_FILE))
    assert [row["id"] for row in rows if row["seen_in_validation"] == "true"] == ["rotated"]


def test_every_run_of_fine_tuned_model_is_searched(first_dataset, scored_dataset):
    second = create_dataset("second", train={"a": make_image(2)}, val={"b": make_image(3), "c": make_image(0)})
    summary, _ = evaluate_leakage(
        scored_dataset, make_training_record(first_dataset), make_training_record(second)
    )
    assert (summary["overlap"], summary["validation_overlap"]) == (["cropped", "flipped", "rotated"], ["new"])


def test_calibration_images_count_as_validation(first_dataset, scored_dataset):
    training = duplicates.add_calibration_descriptors(
        make_training_record(first_dataset) | duplicates.create_leak_record(first_dataset),
        scored_dataset,
        ["test"],
    )
    assert evaluate_leakage(scored_dataset, training)[0]["validation_overlap"] == ["new", "rotated"]


def test_calibration_without_validation_hashes_reports_them_unchecked(first_dataset, scored_dataset):
    training = duplicates.add_calibration_descriptors(
        make_training_record(first_dataset, "fingerprints"), scored_dataset, ["test"]
    )
    summary, text = evaluate_leakage(scored_dataset, training)
    assert len(summary["validation_overlap"]) == 3 and "; the validation images of first" in text


def test_training_dataset_is_searched_once_per_split_and_calibration_counts(monkeypatch):
    dataset = create_dataset(
        "own",
        train={"a": make_image(0)},
        val={"b": make_image(1)},
        test={"c": make_image(2), "d": make_image(3)},
    )
    training = duplicates.add_calibration_descriptors(
        make_training_record(dataset), create_dataset("more", test={"x": make_image(2)}), ["test"]
    )
    searches, find_duplicates = [], matching.find_duplicates
    monkeypatch.setattr(
        matching,
        "find_duplicates",
        lambda *arguments, references: searches.append(1) or find_duplicates(*arguments, references=references),
    )
    assert evaluate_leakage(dataset, training, make_training_record(dataset))[0]["validation_overlap"] == ["c"]
    assert len(searches) == 3


def test_descriptors_and_duplicates_are_cached(first_dataset, monkeypatch):
    expected = (
        duplicates.find_cross_split_duplicates(first_dataset),
        duplicates.create_leak_record(first_dataset),
    )
    assert duplicates.create_leak_record(first_dataset) is expected[1]
    monkeypatch.delattr(matching, "find_duplicates")
    monkeypatch.delattr(matching.ImageDescriptors, "from_images")
    reloaded = prepare_dataset("folder", "first", 96)
    assert (
        duplicates.find_cross_split_duplicates(reloaded),
        duplicates.create_leak_record(reloaded),
    ) == expected


def test_hashes_alone_find_flips_and_report_missing_keypoints(first_dataset, scored_dataset):
    summary, text = evaluate_leakage(scored_dataset, make_training_record(first_dataset, "fingerprints"))
    assert (summary["overlap"], summary["validation_overlap"]) == (["flipped"], None)
    assert not summary["overlap_is_complete"]
    assert "Not checked: cropped or rotated near-duplicates of the training images of first" in text
    assert "; the validation images of first" in text
    summary, text = evaluate_leakage(
        scored_dataset, make_training_record(first_dataset, "fingerprints") | {"fingerprints": None}
    )
    assert (
        summary["overlap"] is None
        and "not checked, because the model has no perceptual hashes of first" in text
    )


def test_training_dataset_needs_no_descriptors_and_matches_roboflow_names():
    one, other = (f"mole_jpg.rf.{number:032x}" for number in range(2))
    blank = Image.new("RGB", (90, 90), "pink")
    dataset = create_dataset(
        "own", train={one: make_image(0), "blank": blank}, val={"c": make_image(1)}, test={other: make_image(2)}
    )
    training = make_training_record(dataset, "fingerprints") | {"fingerprints": None}
    summary, _ = evaluate_leakage(dataset, training)
    assert summary["overlap"] == [other] and summary["overlap_is_complete"]
    assert evaluate_leakage(dataset, training, split="train")[0]["overlap"] == ["blank", one]
    assert evaluate_leakage(dataset, training, split="all")[0]["validation_overlap"] == ["c"]


def test_textureless_images_are_reported_unchecked(first_dataset):
    blank = {"blank": Image.new("RGB", (90, 90), "pink")}
    summary, text = evaluate_leakage(create_dataset("plain", test=blank), make_training_record(first_dataset))
    assert not summary["overlap_is_complete"] and "1 of these images, which have too little texture" in text


def test_calibrated_model_of_release_0_2_reports_its_validation_images_unchecked(scored_dataset):
    create_dataset("calibration", val={"x": make_image(3)})
    calibration, scored = (
        mcan_jax.get_config("mcan:folder", {"data.source": source}) for source in ("calibration", "scored")
    )
    model_path = Path(__file__).parents[1] / "stored/model_format_1.safetensors"
    mcan_jax.calibrate(model_path, calibration, "calibrated.safetensors")
    result = mcan_jax.evaluate("calibrated.safetensors", scored)
    assert result.validation_overlap == ["new"] and not result.overlap_is_complete
    assert "the validation images of a folder of images, of which the model has no" in str(result)


def test_calibration_leak_is_reported_without_training_hashes(first_dataset, scored_dataset):
    record = make_training_record(first_dataset, "fingerprints") | {"fingerprints": None}
    record = duplicates.add_calibration_descriptors(record, scored_dataset, ["test"])
    summary, text = evaluate_leakage(scored_dataset, record)
    assert summary["overlap"] is None and not summary["overlap_is_complete"]
    assert "no perceptual hashes of first" in text and "selected on 4 of these images" in text
