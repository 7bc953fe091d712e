"""Test servers on loopback, with a fake model that segments dark pixels and supports levels and clicks."""

import contextlib
import io
import threading
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np
import requests
from ml_collections import ConfigDict
from PIL import Image

from mcan_jax.inference import ensemble
from mcan_jax.inference.predictor import Predictor
from mcan_jax.inference.tta import Logits
from mcan_jax.server.listener import Listener, create_server
from mcan_jax.server.review.app import ReviewSession, create_review_app
from mcan_jax.server.review.settings import ModelSpec
from tests.helpers.fake_predictor import read_verified_rows

SQUARE = {"kind": "polygon", "points": [[10, 10], [29, 10], [29, 29], [10, 29]], "is_foreground": True}


class ThresholdSegmenter:
    image_size = 64

    def __init__(self, model, *, batched):
        self.gray_threshold = model.gray_threshold
        self.predict_config = types.SimpleNamespace(
            flips=False, threshold=0.5, review_below=0.5, one_lesion=True, level=0.0
        )

    def compute_logits(self, pixels):
        logits = (self.gray_threshold - pixels.mean(-1, dtype=np.float32)) / 10
        return [Logits(logits, np.full((self.image_size, self.image_size), 2, np.float32))]

    def compute_click_logits(self, pixels, click_maps):
        return self.compute_logits(pixels[None])[0]


def create_predictor(gray_threshold=128, *, clicks=False):
    model = types.SimpleNamespace(
        gray_threshold=gray_threshold,
        config=types.SimpleNamespace(model=ConfigDict({"name": "threshold", "clicks": clicks})),
        compute_checksum=lambda: f"darker than {gray_threshold}",
    )
    with mock.patch.object(ensemble, "Segmenter", ThresholdSegmenter):
        return Predictor([model])


def load_fake_predictor(model_spec):
    """Every model but the bundled one predicts wider masks. Only "bundled" takes no points."""
    source = model_spec.source
    return create_predictor(128 if source.startswith("bundled") else 160, clicks=source != "bundled")


def create_two_lesion_image():
    """Returns a 400×300 image with dark squares of 120 and 60 pixels, centered at (100, 100) and (310, 210)."""
    pixels = np.full((300, 400, 3), 220, np.uint8)
    pixels[40:160, 40:160] = pixels[180:240, 280:340] = 40
    return Image.fromarray(pixels)


def encode_png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def wait_until(condition, timeout=30):
    """Returns the first truthy result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.02)
    return result


class ServerClient(requests.Session):
    def __init__(self, port):
        super().__init__()
        self.port, self.url, self.trust_env = port, f"http://127.0.0.1:{port}", False

    def request(self, method, url, **options):
        return super().request(method, self.url + url, timeout=60, **options)

    def get_state(self, cursor=""):
        """Returns a review's state, once it has predicted all images."""

        def get_idle_state():
            state = self.get("/api/state", params={"cursor": cursor}).json()
            return not state["isBusy"] and state

        return wait_until(get_idle_state)

    def get_images(self):
        """Returns a review's images, sorted and keyed by name."""
        return dict(sorted((image["name"], image) for image in self.get_state()["changes"]["images"]))

    def post_edit(self, image, action, **body):
        body = {"expected_checksum": image["checksum"], **body}
        return self.post(f"/api/images/{image['id']}/{action}", json=body)


@contextlib.contextmanager
def run_server(app, port=0):
    listener, server = Listener(None, port), create_server(app)
    thread = threading.Thread(target=server.run, args=([listener.socket],))
    client = ServerClient(listener.socket.getsockname()[1])
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield client
    finally:
        client.close()
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def run_review(*inputs, port=0, token=None, **options):
    with mock.patch.object(ModelSpec, "load_predictor", load_fake_predictor):
        session = ReviewSession([Path(path) for path in inputs], Path("predictions"), **options)
        with run_server(create_review_app(session, token=token), port) as client:
            yield client


def read_saved_mask(name):
    return np.asarray(Image.open(f"predictions/{name}_segmentation.png").convert("L")) > 0


def wait_for_row(name, **expected_cells):
    """Returns the row of `name`, once the background export has written `expected_cells` to it."""

    def read_expected_row():
        try:
            row = read_verified_rows("predictions").get(f"{name}_segmentation.png")
        except AssertionError, FileNotFoundError:  # The server replaced a mask after the table was read.
            return None
        return row and expected_cells.items() <= row.items() and row

    return wait_until(read_expected_row)
