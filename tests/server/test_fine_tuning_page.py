"""Drives the fine-tuning dialog in Chromium, with a fake job and fake models, and checks the files on disk."""

import json
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from lesion_io import tables
from mcan_jax.prediction_store import batch_commit
from mcan_jax.server.review import fine_tuning, fine_tuning_process, fine_tuning_results
from mcan_jax.server.review.prediction_worker import PredictionWorker
from tests.helpers.editor_page import expect
from tests.helpers.fake_predictor import save_image
from tests.helpers.servers import SQUARE, ThresholdSegmenter, read_saved_mask, run_review, wait_until

pytestmark = pytest.mark.slow
JOB_DIRECTORY = Path("predictions/.mcan/fine-tuning")
# Holds the job open until the test has written its result.
FAKE_JOB_CODE = """
import json, pathlib, time
state_file = pathlib.Path(json.loads(input())["job_directory"], "state.json")
while "done" not in state_file.read_text():
    time.sleep(0.05)
"""


def write_model(day, differences):
    """Writes a fine-tuned model whose paired differences in IoU are `differences`, and returns its id."""
    path = Path(f"predictions/fine-tuned/2027-01-{day:02}-120000.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    Path("predictions/.mcan").mkdir(exist_ok=True)
    ious_after = {str(index): 0.8 + difference for index, difference in enumerate(differences)}
    statuses = {key: "accepted" if int(key) % 2 else "corrected" for key in ious_after}
    result = fine_tuning_process.compare_models(
        "bundled-large", statuses, dict.fromkeys(statuses, 0.8), ious_after
    )
    fine_tuning_results.write_result(path, result._replace(image_count=5 * len(differences)))
    path.touch()
    return path.name


def review_images(client, names):
    images = client.get_images()
    for name in names:
        assert client.post_edit(images[name], "correct", shapes=[SQUARE]).ok


def open_dialog(page):
    page.get_by_role("button", name="Improve model").click()
    expect(page.locator("#redo-status")).to_be_visible()
    return page


def use_model(page, name):
    page.get_by_role("radio", name=name).check()
    page.get_by_role("button", name="Use this model").click()
    expect(page.locator(".model", has_text="In use")).to_contain_text(name)


def wait_for_redo(page):
    expect(page.locator("#redo-status")).to_have_text("Every unreviewed outline is from the model in use.")


def read_settings():
    return json.loads(Path("predictions/.mcan/review.json").read_text())


def count_mask_pixels(names):
    return np.array([read_saved_mask(name).sum() for name in names])


def test_each_model_has_a_verdict_and_only_a_better_one_is_recommended(open_page):
    cases = [
        ([0.1] * 2, "Too few images to judge", "needs at least 6"),
        ([0.1, -0.09] * 4, "No clear difference", "could be chance"),
        ([-0.1] * 8, "Worse", "10.0 points lower than “Default bundled model”"),
        ([0.05] * 8, "Better", "5.0 points higher"),
    ]
    model_ids = [write_model(day, differences) for day, (differences, *_) in enumerate(cases, start=1)]
    with run_review("images") as client:
        page = open_dialog(open_page(client, path="/#gallery"))
        page.set_viewport_size({"width": 320, "height": 568})
        expect(page.locator(".model")).to_have_count(len(cases) + 2)
        for model_id, (_, label, explanation) in zip(model_ids, cases, strict=True):
            page.get_by_role("radio", name=label).check()
            expect(page.locator(".model-details:visible")).to_contain_text(explanation)
            expect(page.locator(".model-details:visible")).to_contain_text(f"fine-tuned/{model_id}")
            expect(page.locator("#activate-model")).to_have_class("primary" if label == "Better" else "")
            expect(page.locator("#activate-model")).to_be_in_viewport(ratio=1)
            assert page.locator("#fine-tuning-body").evaluate("body => body.scrollWidth <= body.clientWidth")
    assert not Path("predictions/.mcan/review.json").exists()  # Selecting a model does not activate it.


def test_any_model_can_be_chosen_and_the_choice_survives_a_restart(open_page):
    model_id = write_model(1, [-0.1] * 8)
    with run_review("images") as client:
        review_images(client, "a")
        initial_areas = count_mask_pixels("abc")
        page = open_dialog(open_page(client, path="/#gallery"))
        use_model(page, "Fine-tuned 2027-01-01 12:00:00")
        wait_for_redo(page)
        assert (count_mask_pixels("abc") > initial_areas).tolist() == [False, True, True]
        assert read_settings()["model"] == model_id
    with run_review("images", port=client.port):
        page.reload()
        expect(open_dialog(page).get_by_role("radio", name="Fine-tuned")).to_be_checked()
        use_model(page, "Default bundled model")
        wait_for_redo(page)
    with run_review("images") as client:
        assert read_settings()["model"] == "bundled-large"
        assert client.get("/api/models").json()["activeId"] == "bundled-large"
    assert np.array_equal(count_mask_pixels("abc"), initial_areas)


def test_fine_tuning_again_keeps_the_earlier_results(open_page, monkeypatch):
    monkeypatch.setattr(fine_tuning, "SUBPROCESS_CODE", FAKE_JOB_CODE)
    for seed in range(3, 10):
        save_image(f"images/{seed}.png", seed)

    def start_job(button_name):
        page.get_by_role("button", name=button_name, exact=True).dblclick()  # The second click is on Stop.
        expect(page.locator("#fine-tuning progress")).to_be_visible()

    def finish_job(model_id):
        tables.write_json(JOB_DIRECTORY / "state.json", {"stage": "done", "model": model_id})
        expect(page.locator("#fine-tuning progress")).to_be_hidden()

    with run_review("images") as client:
        review_images(client, client.get_images())
        page = open_dialog(open_page(client, path="/#gallery"))
        start_job("Fine-tune")
        finish_job(first_id := write_model(1, [0.1] * 6))
        expect(page.get_by_role("radio", name="Better")).to_be_checked()

        start_job("Fine-tune again")
        expect(page.locator(".model-details:visible")).to_contain_text("10.0 points higher")
        page.get_by_role("button", name="Stop").click()
        start_job("Fine-tune")
        finish_job(None)
        expect(page.locator("#job-status")).to_contain_text("added no model")
        start_job("Fine-tune again")
        finish_job(write_model(2, [-0.1] * 6))
        expect(page.get_by_role("radio", name="Worse")).to_be_checked()
        use_model(page, "Better")
    assert read_settings()["model"] == first_id
    results = map(fine_tuning_results.read_result, fine_tuning_results.list_model_files(Path("predictions")))
    assert [result.verdict for result in results] == ["worse", "better"]


def test_restart_during_a_redo_finishes_it(open_page, monkeypatch):
    names = [*"abc", *map(str, range(3, 40))]
    for name in names[3:]:
        save_image(f"images/{name}.png", int(name))
    write_model(1, [0.1] * 6)
    permits, compute_logits, stop = (
        threading.Semaphore(2),
        ThresholdSegmenter.compute_logits,
        PredictionWorker.stop,
    )

    def compute_with_permit(segmenter, pixels):
        assert segmenter.gray_threshold == 128 or permits.acquire(timeout=60)
        return compute_logits(segmenter, pixels)

    def stop_blocked_worker(worker):
        nonlocal permits
        worker._stop_event.set()
        worker._interrupt_event.set()
        blocking_permits, permits = permits, threading.Semaphore(len(names))
        blocking_permits.release(len(names))
        stop(worker)

    monkeypatch.setattr(ThresholdSegmenter, "compute_logits", compute_with_permit)
    monkeypatch.setattr(batch_commit, "map_in_threads", map)  # The first two images must get the permits.
    monkeypatch.setattr(PredictionWorker, "stop", stop_blocked_worker)
    with run_review("images") as client:
        client.get_state()
        initial_areas = count_mask_pixels(names)
        page = open_dialog(open_page(client, path="/#gallery"))
        use_model(page, "Better")
        expect(page.locator("#redo-status")).to_contain_text("Redoing")
        wait_until(lambda: (count_mask_pixels(names) > initial_areas).any())
    assert not (count_mask_pixels(names) > initial_areas).all() and read_settings()["is_redo_pending"]
    expect(page.locator("#fine-tuning-error")).to_contain_text("does not answer")

    permits = threading.Semaphore(0)
    with run_review("images", port=client.port):
        page.reload()
        expect(open_dialog(page).locator("#redo-status")).to_contain_text("Redoing")
        permits.release(len(names))
        wait_for_redo(page)
        assert (count_mask_pixels(names) > initial_areas).all() and not read_settings()["is_redo_pending"]


def test_result_and_choice_of_release_0_3_0_open(open_page):
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored/predictions_0.3.0.zip") as archive:
        archive.extractall("stored")
    Path("images").rename("unused")
    for path in Path("stored").iterdir():
        path.rename(path.name)
    JOB_DIRECTORY.mkdir()
    Path("predictions/fine-tuned").mkdir(exist_ok=True)
    for name in ("tuned", "earlier"):  # The stored review.json names the first.
        Path(f"predictions/fine-tuned/{name}.safetensors").touch()
    scores = {"corrected": {"photos": 7, "before": 0.5, "after": 0.75}}
    state = {"stage": "done", "photos": 35, "model": "tuned.safetensors", "scores": scores, "seen": 2}
    tables.write_json(JOB_DIRECTORY / "state.json", state)
    with run_review(".") as client:
        page = open_dialog(open_page(client, path="/#gallery"))
        active_model = page.locator(".model", has_text="In use")
        expect(active_model.locator("tr").nth(1).locator("td")).to_have_text(
            ["Corrected", "7", "50.0%", "75.0%"]
        )
        for text in ("No verdict", "learnt from 2 of these", "35 reviewed images"):
            expect(active_model).to_contain_text(text)
        expect(page.locator(".model", has_text="earlier.safetensors")).to_contain_text("scores were not kept")
        # 0.3.0 did not store that a redo was unfinished, so the page offers it.
        expect(page.locator("#redo-status")).to_contain_text("Another model drew")
        page.get_by_role("button", name="Redo unreviewed outlines").click()
        wait_for_redo(page)
    assert fine_tuning_results.read_result(Path("predictions/fine-tuned/tuned.safetensors")).image_count == 35
