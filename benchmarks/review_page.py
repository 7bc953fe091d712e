"""Measures the review page's latencies on synthetic images, in headless Chromium without a GPU."""

import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import commands, inputs
from benchmarks.harness import BenchmarkOptions, ResultRow
from benchmarks.serving import start_server

LARGE_IMAGE_SIZE, LARGE_IMAGE_COUNT = (6000, 4000), 10
ACCEPT_COUNT = 5
CLICK_COUNT = 12
SEARCH_TEXTS = ("1", "12", "123", "1234", "9", "")  # The images are named by their indices.
VIEWPORT = {"width": 1440, "height": 900}
DWELL_MILLISECONDS = 1500  # How long each image is shown before it is accepted.
# A frame has been painted when the animation frame after it starts.
INIT_SCRIPT = """
window.waitForPaint = () =>
    new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
window.waitUntil = async (predicate) => {
    while (!predicate()) await new Promise((resolve) => setTimeout(resolve, 4));
    await waitForPaint();
};
window.hasState = (...states) => states.includes(document.querySelector("#editor")?.dataset.state);
window.hasContour = () => hasState("opening", "ready");
addEventListener("pointerup", (event) => {
    const painted = waitUntil(() => !hasState("waiting"));
    window.outlineLatency = painted.then(() => performance.now() - event.timeStamp);
});
window.inputLatencies = [];
for (const type of ["input", "pointermove"]) {
    addEventListener(type, async (event) => {
        await waitForPaint();
        inputLatencies.push(performance.now() - event.timeStamp);
    });
}
"""
TIME_ACCEPT_SCRIPT = """async () => {
    const start = performance.now();
    document.querySelector("#accept").click();
    await waitUntil(hasContour);
    return (performance.now() - start) / 1000;
}"""
# Returns pairs of screen positions, inside and outside the lesion, on rows that are evenly spaced across it.
BORDER_POSITIONS_SCRIPT = """async (count) => {
    const { editor } = await import("/page/editor/state-machine.js");
    const { transform } = await import("/page/editor/viewport.js");
    const { left, top } = document.querySelector("#viewport").getBoundingClientRect();
    const { x: offsetX, y: offsetY, zoom } = transform;
    const toScreen = (x, y) => [left + offsetX + x * zoom, top + offsetY + y * zoom];
    const { runs } = editor.maskDocument.mask.shapes[0];
    return Array.from({ length: count }, (_, index) => {
        const [row, start, end] = runs[Math.floor((0.2 + (0.6 * index) / count) * runs.length)];
        return [toScreen(start + 0.1 * (end - start), row), toScreen(0.9 * start, row)];
    });
}"""
TIME_SEARCH_SCRIPT = """async (text) => {
    const [input, start] = [document.querySelector("#search"), performance.now()];
    input.value = text;
    input.dispatchEvent(new Event("input", { bubbles: true }));
    await waitUntil(() => [...document.querySelectorAll(".tile strong")].every(
        (name) => name.textContent.includes(text)
    ));
    return (performance.now() - start) / 1000;
}"""
WAIT_FOR_THUMBNAILS_SCRIPT = """() => waitUntil(() => {
    const thumbnails = [...document.querySelectorAll(".tile img")];
    const visible = thumbnails.filter((thumbnail) => thumbnail.getBoundingClientRect().top < innerHeight);
    return visible.length && visible.every((thumbnail) => thumbnail.naturalWidth);
})"""


def run_benchmark(options: BenchmarkOptions) -> Iterator[ResultRow]:
    from playwright.sync_api import sync_playwright

    from benchmarks.prediction_store import create_filled_directory

    root, gallery_size = options.temp_directory, 25 * options.image_count
    jpegs = [jpeg for jpeg, _ in inputs.generate_pairs(LARGE_IMAGE_SIZE, count=3)]
    large_images = inputs.write_repeated_files(jpegs, root / "large", "{}.jpg", LARGE_IMAGE_COUNT)
    commands.run_python(
        ["main.py", "--mode=predict", f"--input={large_images}/0.jpg", f"--output={root}/warmup"]
    )
    create_filled_directory(gallery := root / "gallery", gallery_size)
    create_filled_directory(archive := root / "archive", archive_size := 100 * options.image_count)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        page = browser.new_page(viewport=VIEWPORT)
        page.set_default_timeout(120_000)
        page.add_init_script(INIT_SCRIPT)
        yield from _benchmark_editor(page, large_images, root / "predictions")
        yield from _benchmark_gallery(page, gallery / "images", gallery / "predictions", gallery_size)
        yield from _benchmark_search(page, archive / "images", archive / "predictions", archive_size)


def _benchmark_editor(page: Any, images: Path, output_directory: Path) -> Iterator[ResultRow]:
    start = time.perf_counter()
    with _start_review_server(images, output_directory) as (port, _):
        page.goto(f"http://127.0.0.1:{port}/")
        page.evaluate("waitUntil(hasContour)")
        yield _make_row("24 MP: from launch to the first contour", time.perf_counter() - start, "s")
        page.get_by_text(f"of {LARGE_IMAGE_COUNT} left to review").wait_for()
        yield _make_row(f"24 MP: the next image, slowest of {ACCEPT_COUNT}", _time_next_image(page))

        latencies = _time_clicks(page)
        yield _make_row(f"24 MP: click to outline, median of {CLICK_COUNT}", statistics.median(latencies))
        yield _make_row(f"24 MP: click to outline, slowest of {CLICK_COUNT}", max(latencies))

        slider = page.locator("#slider:enabled").bounding_box()
        path = [(slider["x"] + slider["width"] * x, slider["y"] + 10) for x in np.linspace(0.05, 0.95, 40)]
        yield _make_row("24 MP: slider latency, 95th percentile", _measure_drag_latency(page, path))
        page.get_by_text("Saved", exact=True).wait_for()
        page.keyboard.press("b")
        path = [(600 + 250 * np.cos(angle), 450 + 250 * np.sin(angle)) for angle in np.linspace(0, 6, 60)]
        yield _make_row("24 MP: brush latency, 95th percentile", _measure_drag_latency(page, path))


def _benchmark_gallery(page: Any, images: Path, output_directory: Path, size: int) -> Iterator[ResultRow]:
    with _start_review_server(images, output_directory) as (port, _):
        start = time.perf_counter()
        page.goto(f"http://127.0.0.1:{port}/#gallery")
        page.evaluate(WAIT_FOR_THUMBNAILS_SCRIPT)
        yield _make_row(f"{size:,} images: the gallery, with its thumbnails", time.perf_counter() - start, "s")
        page.locator(".tile").first.click()
        yield _make_row(f"{size:,} images: the next image, slowest of {ACCEPT_COUNT}", _time_next_image(page))


def _benchmark_search(page: Any, images: Path, output_directory: Path, size: int) -> Iterator[ResultRow]:
    """Times a search from its input event to the frame with its tiles, whose thumbnails load afterward."""
    with _start_review_server(images, output_directory) as (port, _):
        page.goto(f"http://127.0.0.1:{port}/#gallery")
        page.locator("#gallery[aria-busy=false]").wait_for()
        durations = []
        for text in SEARCH_TEXTS:
            page.wait_for_timeout(DWELL_MILLISECONDS)
            durations.append(page.evaluate(TIME_SEARCH_SCRIPT, text))
        yield _make_row(f"{size:,} images: a search, slowest of {len(SEARCH_TEXTS)}", max(durations))


def _start_review_server(images: Path, output_directory: Path) -> Any:
    return start_server("--mode=review", "--no-browser", f"--input={images}", f"--output={output_directory}")


def _make_row(name: str, seconds: float, unit: str = "ms") -> ResultRow:
    return ResultRow(f"review, {name}", "", seconds, None, unit)


def _time_next_image(page: Any) -> float:
    """Returns the longest time from a click on Accept to the next image's contour."""
    durations = []
    for _ in range(ACCEPT_COUNT):
        page.locator("#accept:enabled").wait_for()
        page.wait_for_timeout(DWELL_MILLISECONDS)
        durations.append(page.evaluate(TIME_ACCEPT_SCRIPT))
    return max(durations)


def _time_clicks(page: Any) -> list[float]:
    """Returns the seconds from each click to the frame with its outline, and leaves the mask unchanged.

    Positive and negative clicks alternate around the lesion's border, on the side where they need the model.
    """
    page.keyboard.press("c")
    positions = page.evaluate(BORDER_POSITIONS_SCRIPT, CLICK_COUNT)
    latencies = []
    for index, (inside, outside) in enumerate(positions):
        page.wait_for_timeout(DWELL_MILLISECONDS)
        with page.expect_response("**/correct"):  # A click that changes nothing would time out.
            page.mouse.click(*(inside if index % 2 else outside), button="right" if index % 2 else "left")
            latencies.append(page.evaluate("outlineLatency") / 1000)
        with page.expect_response("**/correct"):
            page.keyboard.press("Control+z")
    return latencies


def _measure_drag_latency(page: Any, path: list[tuple[float, float]]) -> float:
    """Returns the 95th percentile of the seconds from an input event to its frame, while the server saves."""
    page.mouse.move(*path[0])
    page.mouse.down()
    page.evaluate("inputLatencies.length = 0")
    for point in path[1:]:
        page.mouse.move(*point)
    page.mouse.up()
    return float(np.percentile(page.evaluate("waitForPaint().then(() => inputLatencies)"), 95)) / 1000
