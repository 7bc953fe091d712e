"""Drives the review page in Chromium, and checks the files on disk."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mcan_jax
from mcan_jax.config.building import build_model
from mcan_jax.geometry.rasterization import encode_runs
from mcan_jax.models.interface import init_variables
from mcan_jax.server.prediction_api import create_prediction_app
from mcan_jax.storage import model_file
from tests.helpers.editor_page import expect
from tests.helpers.fake_predictor import read_verified_rows, save_image
from tests.helpers.servers import (
    ServerClient,
    create_predictor,
    read_saved_mask,
    run_review,
    run_server,
    wait_for_row,
    wait_until,
)

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
WIDTH, HEIGHT = SIZE = (400, 300)


def test_keys_accept_skip_and_clear_masks_in_order_of_confidence(open_page):
    with run_review("images") as client:
        images = client.get_images()
        first, second, third = sorted(images, key=lambda name: images[name]["confidence"])
        page = open_page(client)
        for name, key in ((first, "Enter"), (second, "s"), (third, "n")):
            expect(page.locator("#name")).to_have_text(name)
            expect(page.locator("#accept")).to_be_enabled()
            page.keyboard.press(key)
        expect(page.locator("#progress-text")).to_have_text("1 of 3 left to review")
        for name, status in ((third, "no_lesion"), (first, "accepted"), (second, "predicted")):
            assert wait_for_row(name, status=status)
        assert not read_saved_mask(third).any()
        expect(page.locator(".tile strong")).to_have_text([first, second, third])
        page.get_by_role("button", name="To review").click()
        expect(page.locator(".tile strong")).to_have_text([second])


def test_deleted_image_leaves_the_gallery(open_page):
    with run_review("images") as client:
        page = open_page(client, path="/#gallery")
        expect(page.locator(".tile")).to_have_count(3)
        Path("images/a.png").unlink()
        client.get("/download/table")
        expect(page.locator(".tile")).to_have_count(2)
        expect(page.locator("#hidden-records")).to_contain_text("1 outline")


def test_dropped_images_are_predicted_and_names_are_not_parsed_as_html(open_page):
    name = "<img src=x onerror=document.title=1>&amp;"
    save_image(f"markup/{name}.png", 5)
    drop_script = """(files) => {
        const dataTransfer = new DataTransfer();
        for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    with run_review(token="secret") as client:
        page = open_page(client, path="/?token=secret")
        expect(page.get_by_text("Drop images or a directory here")).to_be_visible()
        page.evaluate(
            drop_script, [["a.png", list(Path("images/a.png").read_bytes())], [f"{name}.jpg", [1, 2]]]
        )
        expect(page.locator("#name")).to_have_text("a")
        page.keyboard.press("g")
        expect(page.locator("#file-errors li")).to_contain_text(f"{name}.jpg: The image cannot be read")
        assert Path("predictions/added-photos/a.png").read_bytes() == Path("images/a.png").read_bytes()
    with run_review("markup") as client:
        page = open_page(client, name)
        expect(page.locator("#name")).to_have_text(name)
        page.keyboard.press("g")
        expect(page.get_by_text(name).and_(page.locator(".tile strong"))).to_be_visible()
        assert page.title() == "Lesion review"


def test_api_docs_page_renders_and_uploads_an_image(open_page):
    with run_server(create_prediction_app(create_predictor())) as client:
        page = open_page(client)
        expect(page.get_by_role("heading", name="POST /predict")).to_be_visible()
        expect(page.get_by_role("heading", name="Fields of lesions")).to_be_visible()
        page.get_by_label("An image").set_input_files("images/a.png")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#response")).to_contain_text(f'"width": {WIDTH}')


def test_command_fine_tunes_replaces_only_unreviewed_masks_and_survives_sigkill(open_page):
    """Uses a real model with one weight, whose initial masks are too tight."""
    overrides = {
        "model.name": "tests.helpers.threshold_model:ThresholdModel",
        "data.image_size": 32,
        "preprocess.standardise": "none",
    }
    config = mcan_jax.get_config("unet", overrides)
    variables = init_variables(build_model(config), seed=0, image_size=32)
    training = [{"epoch": 1, "data": {"title": "nothing", "digest": ""}, "train": {}}]
    model = model_file.TrainedModel.from_config(config, variables, training)
    model_file.write_model_file(model, Path("tight.safetensors"))
    for seed in range(3, 13):
        save_image(f"images/{seed}.png", seed, SIZE)
    command = [sys.executable, ROOT / "main.py", "--mode=review", "--input=images", "--port=0", "--no-browser"]
    flags = ["--model=tight.safetensors", "--trust-model-code"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([*command, *flags], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = ServerClient(int(re.search(r":(\d+)/", process.stderr.readline())[1]))
            *reviewed, unreviewed = client.get_images().values()
            for image in reviewed:
                wide_mask = np.asarray(Image.open(f"images/{image['name']}.png").convert("L")) < 150
                client.post_edit(image, "correct", shapes=[{"kind": "saved", "runs": encode_runs(wide_mask)}])
            masks_before = {image["name"]: read_saved_mask(image["name"]) for image in (*reviewed, unreviewed)}

            page = open_page(client)
            page.get_by_role("button", name="Improve model").click()
            page.get_by_role("button", name="Fine-tune", exact=True).click()
            expect(page.locator("#fine-tuning progress")).to_be_visible()
            expect(page.locator("#fine-tuning progress")).to_be_hidden(timeout=600_000)
            new_model = page.locator(".model:has(:checked)")
            expect(new_model).to_contain_text("Too few images to judge")
            (count, iou_before, iou_after), accepted = (
                new_model.locator("tr").nth(row).locator("td").all_inner_texts()[1:] for row in (1, 2)
            )
            assert (count, accepted[0]) == ("2", "0") and float(iou_after[:-1]) > float(iou_before[:-1])
            page.get_by_role("button", name="Use this model").click()
            wait_until(lambda: client.get_images()[unreviewed["name"]]["checksum"] != unreviewed["checksum"])
        finally:
            process.kill()
    changed = [name for name, mask in masks_before.items() if not np.array_equal(read_saved_mask(name), mask)]
    assert changed == [unreviewed["name"]]
    (fine_tuned_file,) = Path("predictions/fine-tuned").iterdir()
    assert not Path("runs").exists()
    with run_review("images") as client:
        assert client.get("/api/models").json()["activeId"] == fine_tuned_file.name
    assert len(read_verified_rows("predictions")) == 13
