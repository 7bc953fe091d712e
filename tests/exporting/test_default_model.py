"""The default model's ONNX file, as docs/export.md and the page in examples/ use it."""

import base64
import functools
import http.server
import io
import json
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import mcan_jax
from mcan_jax.inference import prompted_segmentation
from tests.exporting.test_prediction_graph import CONFIDENCE_TOLERANCE, create_image

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
DROP_SCRIPT = """([content, name]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), letter => letter.charCodeAt(0))], name));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
}"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    mcan_jax.export("bundled-large", directory / "model.onnx", model_card=True)
    return directory


@pytest.fixture(autouse=True)
def _without_retry_of_blurred_masks(monkeypatch):
    """The file and the page lack this step of `predict`, as docs/export.md says."""
    monkeypatch.setattr(prompted_segmentation, "MAX_BLURRED_SHARPNESS", 0)


def test_file_is_standard_and_has_no_path(site_directory):
    model = onnx.load(site_directory / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert model.ir_version == 8
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert float(metadata["threshold"]) == mcan_jax.load().threshold
    assert all("fingerprints" not in run for run in json.loads(metadata["mcan_jax"])["training"])
    assert f"{ROOT}/".encode() not in (site_directory / "model.onnx").read_bytes()
    assert "runs in ONNX Runtime" in (site_directory / "README.md").read_text("utf-8")


def test_documented_programs_match_predict(site_directory, monkeypatch):
    monkeypatch.chdir(site_directory)
    create_image(1).resize((1500, 1100)).save("lesion.jpg")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)
    model, image, variables = mcan_jax.load(), Image.open("lesion.jpg"), {}
    for program in programs:
        exec(program, variables)

    prompted = model.predict(image, points=[(760, 540), (1400, 1000)], point_labels=[1, 0])
    assert variables["confidence"][0] == pytest.approx(prompted.confidence, abs=CONFIDENCE_TOLERANCE)
    model.ensemble.one_lesion = False
    expected = model.predict(image).mask
    assert expected.any() and np.mean(np.asarray(Image.open("mask.png")) != expected) < 1e-4
    inputs = onnxruntime.InferenceSession("prompted.onnx").get_inputs()
    assert [value.name for value in inputs] == ["pixels", "points", "point_labels", "box"]


def test_page_has_the_zoom_settings_of_predict():
    (declarations,) = re.findall(r"const (MIN_FILL .*);", (EXAMPLES / "index.html").read_text("utf-8"))
    for name, value in re.findall(r"(\w+) = ([\d.]+)", declarations):
        assert getattr(prompted_segmentation, name) == float(value)


@pytest.fixture(scope="module")
def page(site_directory):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (shutil.which("chromium") and (EXAMPLES / "node_modules").exists()):
        pytest.skip("needs Chromium, and `npm install` in examples/")
    for name in ("index.html", "node_modules"):
        (site_directory / name).symlink_to(EXAMPLES / name)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with playwright.sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 900, "height": 900})
            page.set_default_timeout(120_000)
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            yield page
        server.shutdown()


def wait_for_status(page, text):
    page.get_by_role("status").filter(has_text=text).wait_for()
    return page.get_by_role("status").inner_text()


def drop_file(page, content, name):
    page.evaluate(DROP_SCRIPT, [base64.b64encode(content).decode(), name])
    return wait_for_status(page, name)


def assert_page_shows(page, expected, *, min_iou):
    with page.expect_download() as download:
        page.get_by_text("Save the mask").click()
    mask = np.asarray(Image.open(download.value.path()).convert("L")) > 0
    assert np.sum(mask & expected.mask) / np.sum(mask | expected.mask) > min_iou
    (confidence,) = re.findall(r"confidence of (\d\.\d\d)", page.get_by_role("status").inner_text())
    assert float(confidence) == pytest.approx(expected.confidence, abs=0.05)


def test_page_applies_exif_orientation_and_rejects_other_files(page):
    assert "cannot be used" in drop_file(page, b"Not an image", "notes.txt")
    rotated_exif = Image.Exif()
    rotated_exif[0x0112] = 6
    create_image(1).save(content := io.BytesIO(), "JPEG", exif=rotated_exif)
    drop_file(page, content.getvalue(), "rotated.jpg")
    assert_page_shows(page, mcan_jax.load().predict(content.getvalue()), min_iou=0.99)


def test_page_clicks_match_predict(page, tmp_path):
    model, image = mcan_jax.load(), create_image(1, has_second_lesion=True)
    image.save(content := io.BytesIO(), "PNG")
    drop_file(page, content.getvalue(), "two.png")
    points, labels = [(60, 45), (330, 240), (520, 240)], [1, 1, 0]
    for count, ((x, y), label) in enumerate(zip(points, labels, strict=True), start=1):
        page.locator("canvas").click(position={"x": x, "y": y}, modifiers=[] if label else ["Shift"])
        wait_for_status(page, f"After click {count}")
        page.screenshot(path=tmp_path / f"click_{count}.png")
        # The file, as the page gets it: `predict` subsamples decoded pixels for a prompt.
        expected = model.predict(content.getvalue(), points=points[:count], point_labels=labels[:count])
        assert_page_shows(page, expected, min_iou=0.95)
    for _ in points:
        page.get_by_role("button", name="Undo click").click()
    wait_for_status(page, re.compile("^The lesion covers"))
    assert_page_shows(page, model.predict(image), min_iou=0.99)
