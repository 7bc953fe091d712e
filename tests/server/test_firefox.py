"""Runs the review page's main flow in Debian's Firefox, with Selenium: Playwright needs its own build."""

import shutil
import socket
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.fake_predictor import read_verified_rows, save_image
from tests.helpers.servers import create_two_lesion_image, read_saved_mask, run_review, wait_until

webdriver = pytest.importorskip("selenium.webdriver")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process")]
WIDTH, HEIGHT = 400, 300
TIMEOUT_SECONDS = 90
# geckodriver's profile already disables updates, studies and Safe Browsing.
OFFLINE_PREFERENCES = {
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "browser.region.network.url": "",
    "dom.push.connection.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disablePrefetch": True,
    "network.trr.mode": 5,  # No DNS over HTTPS.
    "network.proxy.type": 1,  # Manual. Loopback addresses are not proxied.
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
}


@pytest.fixture
def firefox():
    """A Firefox that reaches only loopback. The test fails on an uncaught error."""
    binary, geckodriver = shutil.which("firefox-esr"), shutil.which("geckodriver")
    if not (binary and geckodriver):
        pytest.skip("firefox-esr or geckodriver is not on the PATH")
    options, errors = webdriver.FirefoxOptions(), []
    options.binary_location, options.enable_bidi = binary, True
    options.add_argument("--headless")
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It does not listen, so it refuses any remaining background request.
        preferences = dict(OFFLINE_PREFERENCES)
        for key in ("network.proxy.http", "network.proxy.ssl"):
            preferences[key], preferences[f"{key}_port"] = proxy.getsockname()
        for key, value in preferences.items():
            options.set_preference(key, value)
        # With both paths given, Selenium downloads nothing.
        with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver)) as driver:
            driver.script.add_javascript_error_handler(lambda error: errors.append(error.text))
            yield driver
    assert not errors


def find_element(driver, selector):
    """Waits until an element matches `selector` and is visible."""

    def find_visible_elements():
        script = "return [...document.querySelectorAll(arguments[0])].filter((each) => each.checkVisibility())"
        return driver.execute_script(script, selector)

    return wait_until(find_visible_elements, TIMEOUT_SECONDS)[0]


def wait_for_text(driver, selector, text):
    script = "return document.querySelector(arguments[0])?.innerText ?? ''"
    wait_until(lambda: text in driver.execute_script(script, selector), TIMEOUT_SECONDS)


def press_key(driver, key):
    find_element(driver, "#editor[data-state=ready]")
    webdriver.ActionChains(driver).send_keys(key).perform()


def drag_mouse(driver, *points):
    """Drags through `points` of the image, which is centered in the viewport. A single point is a click."""
    viewport, actions = find_element(driver, "#viewport"), webdriver.ActionChains(driver, duration=0)
    zoom = int(find_element(driver, "#zoom-fit").text.rstrip("%")) / 100
    for index, (x, y) in enumerate(points):
        actions.move_to_element_with_offset(viewport, zoom * (x - WIDTH / 2), zoom * (y - HEIGHT / 2))
        if index == 0:
            actions.click_and_hold()
    actions.release().perform()


def wait_for_mask(name, predicate):
    wait_until(lambda: predicate(read_saved_mask(name)), TIMEOUT_SECONDS)
    return read_saved_mask(name)


def test_main_flow_saves_a_click_a_stroke_a_scale_and_verdicts(firefox):
    create_two_lesion_image().save(save_image("images/spots.png"))
    upload_path = save_image("uploads/clear.png", 0, (WIDTH, HEIGHT))
    with run_review("images") as client:
        client.get_state()
        first_lesion = read_saved_mask("spots")
        firefox.get(client.url)
        wait_for_text(firefox, "#name", "spots")
        firefox.find_element("id", "file-picker").send_keys(str(upload_path.resolve()))
        wait_for_text(firefox, "#progress-text", "2 of 2 left")

        press_key(firefox, "c")
        drag_mouse(firefox, (310, 210))
        clicked_mask = wait_for_mask("spots", lambda mask: mask[210, 310])
        assert (clicked_mask >= first_lesion).all() and not first_lesion[210, 310]
        press_key(firefox, "b")
        drag_mouse(firefox, (220, 30), (260, 30), (300, 30))
        wait_for_mask("spots", lambda mask: mask[30, 220:300].all())
        find_element(firefox, "#undo").click()
        wait_for_mask("spots", lambda mask: np.array_equal(mask, clicked_mask))

        press_key(firefox, "m")
        drag_mouse(firefox, (100, 280))
        drag_mouse(firefox, (300, 280))
        find_element(firefox, "[name=millimeters]").send_keys("20 mm", webdriver.Keys.ENTER)
        wait_for_text(firefox, "#area", "mm")
        find_element(firefox, "#accept:enabled").click()
        wait_for_text(firefox, "#name", "clear")
        press_key(firefox, "n")

        find_element(firefox, "#completion-banner")
        find_element(firefox, "#search").send_keys("spo")
        wait_for_text(firefox, "#result-count", "1 ")
        wait_for_text(firefox, ".tile strong", "spots")
        find_element(firefox, "#open-fine-tuning").click()
        wait_for_text(firefox, ".model:has(:checked)", "In use")
    rows = {Path(row["file"]).stem: row for row in read_verified_rows("predictions").values()}
    assert {name: row["status"] for name, row in rows.items()} == {"spots": "corrected", "clear": "no_lesion"}
    assert float(rows["spots"]["area_mm2"]) == pytest.approx(0.1**2 * clicked_mask.sum(), rel=0.05)
    assert np.array_equal(read_saved_mask("spots"), clicked_mask) and rows["clear"]["area"] == "0"
