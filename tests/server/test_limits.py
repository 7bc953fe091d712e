"""Both servers' limits on bodies, timeouts, pending uploads and decoded pixels."""

import contextlib
import socket
import threading
import time
import urllib.error
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.runtime import allocator
from mcan_jax.server import decoding_pool, limits, listener
from mcan_jax.server.prediction_api import create_prediction_app
from tests.helpers.fake_predictor import create_image
from tests.helpers.servers import ServerClient, create_predictor, encode_png, run_review, run_server, wait_until

IMAGE = create_image()
PNG = encode_png(IMAGE)


@pytest.fixture(params=["/predict", "/api/images"])
def upload_path(request):
    return request.param


@pytest.fixture
def client(upload_path, in_process, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100_000)
    monkeypatch.setattr(decoding_pool, "CPU_COUNT", 4)
    is_review = upload_path != "/predict"
    with run_review() if is_review else run_server(create_prediction_app(create_predictor())) as client:
        yield client


def open_connection(client, data):
    connection = socket.create_connection(("127.0.0.1", client.port), timeout=60)
    connection.sendall(data)
    return connection


def format_header(path, content_length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n".encode()


def post_upload(client, path):
    with ServerClient(client.port) as thread_client:
        return thread_client.post(path, data=PNG)


def test_oversized_body_returns_413_with_or_without_content_length(client, upload_path):
    for body in (bytes(5_000_000), iter([bytes(60_000)] * 3)):
        response = client.post(upload_path, data=body)
        assert response.status_code == 413 and "limit" in response.json()["detail"]
    assert client.post(upload_path, files={"file": bytes(200_000)}).status_code == 413
    assert client.post(upload_path, data=PNG).ok


def test_413_reaches_a_client_that_sends_connection_close(client, upload_path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        opener.open(client.url + upload_path, bytes(20_000_000), timeout=30)


@pytest.mark.parametrize(("content_length", "status_code"), [(10**10, b"413"), (1000, b"408")])
def test_missing_body_is_rejected_or_times_out(client, upload_path, monkeypatch, content_length, status_code):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_SECONDS", 0.1)
    with open_connection(client, format_header(upload_path, content_length)) as connection:
        assert connection.recv(100).split()[1] == status_code


@pytest.mark.parametrize("data", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /hea"])
def test_incomplete_header_times_out(client, monkeypatch, data):
    monkeypatch.setattr(listener, "HEADER_TIMEOUT_SECONDS", 1.5)
    with open_connection(client, data) as connection, connection.makefile("rb") as reader:
        assert reader.read().count(b"200 OK") == data.count(b"\r\n\r\n")  # read() returns at EOF.


def test_header_timeout_does_not_apply_to_a_slow_body(client, upload_path, monkeypatch):
    monkeypatch.setattr(listener, "HEADER_TIMEOUT_SECONDS", 1.5)
    with open_connection(client, format_header(upload_path, len(PNG))) as connection:
        time.sleep(1.8)
        connection.sendall(PNG)
        assert connection.recv(100).split()[1] == b"200"


def test_slow_uploads_do_not_block_other_requests(client, upload_path):
    with contextlib.ExitStack() as stack:
        for _ in range(2 * decoding_pool.MAX_PENDING_UPLOADS):
            stack.enter_context(open_connection(client, format_header(upload_path, 99_999) + PNG[:10]))
        assert client.get("/").ok and client.post(upload_path, data=PNG).ok


def test_exceeding_the_buffered_bytes_returns_503_until_they_are_freed(client, upload_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_BYTES", 50_000)
    with open_connection(client, format_header(upload_path, 60_000) + bytes(50_000)):
        assert client.get("/health").ok
        wait_until(lambda: client.post(upload_path, data=PNG).status_code == 503)
    wait_until(lambda: client.post(upload_path, data=PNG).ok)


def test_too_many_pending_uploads_return_503_while_health_responds(client, upload_path, monkeypatch):
    started, can_finish, predict = threading.Event(), threading.Event(), Ensemble.__call__

    def predict_when_allowed(*arguments, **options):
        started.set()
        can_finish.wait(30)
        return predict(*arguments, **options)

    monkeypatch.setattr(decoding_pool, "MAX_PENDING_UPLOADS", 1)
    monkeypatch.setattr(Ensemble, "__call__", predict_when_allowed)
    with ThreadPoolExecutor() as executor:
        first = executor.submit(post_upload, client, upload_path)
        started.wait(30)
        rejected, health = client.post(upload_path, data=PNG), client.get("/health")
        can_finish.set()
        assert (rejected.status_code, rejected.headers["Retry-After"]) == (503, "1")
        assert health.json()["status"] == "ok" and first.result().ok
    assert client.post(upload_path, data=PNG).ok


@pytest.mark.parametrize(("budget_in_images", "max_concurrency"), [(2, 2), (0.5, 1)])
def test_decoded_pixels_are_bounded_and_memory_is_released(
    client, upload_path, monkeypatch, budget_in_images, max_concurrency
):
    active_calls, concurrency_samples, released, predict = [], [], threading.Event(), Ensemble.__call__

    def predict_and_count(*arguments, **options):
        active_calls.append(None)
        time.sleep(0.05)
        concurrency_samples.append(len(active_calls))
        active_calls.pop()
        return predict(*arguments, **options)

    monkeypatch.setattr(Ensemble, "__call__", predict_and_count)
    monkeypatch.setattr(decoding_pool, "MAX_PIXELS_IN_FLIGHT", budget_in_images * IMAGE.width * IMAGE.height)
    monkeypatch.setattr(decoding_pool, "MIN_PIXELS_TO_RELEASE", 1)
    monkeypatch.setattr(decoding_pool, "RELEASE_DELAY_SECONDS", 0)
    monkeypatch.setattr(allocator, "release_freed_memory", released.set)
    with ThreadPoolExecutor(8) as executor:
        assert all(response.ok for response in executor.map(post_upload, [client] * 8, [upload_path] * 8))
    assert max(concurrency_samples) <= max_concurrency and released.wait(30)


def test_failed_decoding_frees_its_pixels_with_its_reservation():
    references = []

    def decode_truncated_image():
        pixels = np.zeros(1)
        references.append(weakref.ref(pixels))
        raise OSError("truncated")

    with pytest.raises(OSError, match="truncated") as error_info, decoding_pool.PixelBudget().reserve(1):
        decode_truncated_image()
    assert error_info.tb and references[0]() is None
