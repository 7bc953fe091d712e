"""Archive downloads, against a loopback server."""

import dataclasses
import functools
import hashlib
import http.server
import logging
import threading
import types
from pathlib import Path

import pytest

from lesion_io.errors import DataError
from mcan_jax.data.loading import prepare_dataset
from tests.helpers import sources
from tfds_isic import downloads
from tfds_isic.builders import isic


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves mock versions of ISIC 2017's archives, whose checksums replace the real ones."""
    extracted = sources.write_isic(
        tmp_path / "extracted", isic.ARCHIVES_2017, {"train": [1, 2], "val": [3], "test": [4]}
    )
    published = sources.zip_directories(extracted, tmp_path / "site/2017")

    def with_checksum(archive, algorithm):
        hexdigest = hashlib.new(algorithm, (published / f"{archive.name}.zip").read_bytes()).hexdigest()
        return dataclasses.replace(archive, checksum=f"{algorithm}:{hexdigest}")

    for split, (images, masks) in isic.ARCHIVES_2017.items():
        monkeypatch.setitem(
            isic.ARCHIVES_2017, split, (with_checksum(images, "md5"), with_checksum(masks, "sha256"))
        )

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            if server.errors:
                return self.send_error(server.errors.pop())
            start = start if server.supports_ranges else 0
            body = Path(self.translate_path(self.path)).read_bytes()[start:]
            self.send_response(200 if not start else 206 if body else 416)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[: server.max_response_bytes])

    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requested_paths, server.published, server.supports_ranges = [], published, True
        server.errors, server.max_response_bytes, server.delays = [], None, []
        monkeypatch.setattr(downloads, "time", types.SimpleNamespace(sleep=server.delays.append))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(downloads, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_download_logs_size_and_fetches_each_archive_once(server, caplog):
    caplog.set_level(logging.INFO, "tfds_isic")
    assert prepare_dataset("isic2017", "", 32).count_examples("all") == 4
    assert "6 archives, 13.0 GB" in caplog.messages[0]
    assert prepare_dataset("isic2017", "", 64).count_examples("all") == 4
    assert len(server.requested_paths) == 6


def test_checksum_mismatch_refetches_only_that_archive(server, data_dir):
    path = server.published / "ISIC-2017_Test_v2_Part1_GroundTruth.zip"
    original = path.read_bytes()
    path.write_bytes(original + b"\0")
    with pytest.raises(DataError, match=r"Test_v2_Part1_GroundTruth\.zip has the wrong checksum"):
        prepare_dataset("isic2017", "", 32)
    assert not (data_dir / "downloads/manual" / path.name).exists()
    path.write_bytes(original)
    assert prepare_dataset("isic2017", "", 32).count_examples("test") == 1
    assert len(server.requested_paths) == 7


@pytest.mark.parametrize(("supports_ranges", "partial_size"), [(True, 500), (True, None), (False, 500)])
def test_interrupted_download_resumes(server, data_dir, supports_ranges, partial_size):
    path, server.supports_ranges = server.published / "ISIC-2017_Training_Data.zip", supports_ranges
    content = path.read_bytes()
    (data_dir / "downloads/manual").mkdir(parents=True)
    (data_dir / f"downloads/manual/{path.name}.partial").write_bytes(content[:partial_size])
    if supports_ranges:  # The checksum matches only if the first bytes are not downloaded again.
        path.write_bytes(bytes(500) + content[500:])
    assert prepare_dataset("isic2017", "", 32).count_examples("train") == 2


def test_download_retries_dropped_connections_and_transient_errors(server, monkeypatch):
    monkeypatch.setattr(downloads, "MEGABYTE", 100)  # The chunk size.
    server.errors, server.max_response_bytes = [503, 429], 200
    assert prepare_dataset("isic2017", "", 32).count_examples("all") == 4
    assert len(server.delays) > 2 * len(downloads.RETRY_DELAYS)


def test_download_fails_after_retries_without_progress(server, monkeypatch):
    monkeypatch.setattr(downloads, "MEGABYTE", 100)
    server.supports_ranges, server.max_response_bytes = False, 200
    with pytest.raises(DataError, match=r"Training_Data\.zip could not be downloaded"):
        prepare_dataset("isic2017", "", 32)
    assert server.delays == list(downloads.RETRY_DELAYS)


def test_permanent_http_error_is_not_retried(server):
    server.errors = [404]
    with pytest.raises(DataError, match="could not be downloaded"):
        prepare_dataset("isic2017", "", 32)
    assert len(server.requested_paths) == 1


def test_sizes_are_in_bytes():
    assert isic.ARCHIVES_2018["train"][0].size == pytest.approx(11_165_358_566, rel=0.001)


def test_offline_error_lists_urls_and_directory(server, data_dir):
    server.shutdown()
    server.server_close()
    with pytest.raises(DataError) as raised:
        prepare_dataset("isic2017", "", 32)
    assert str(data_dir / "downloads/manual") in str(raised.value)
    assert str(raised.value).count(downloads.BASE_URL) == 6
    assert sum(server.delays) < 10


def test_prepared_subset_does_not_replace_official_dataset(server, tmp_path):
    prepare_dataset(
        "isic2017", str(sources.write_isic(tmp_path / "sample", isic.ARCHIVES_2017, {"train": [9]})), 32
    )
    assert prepare_dataset("isic2017", "", 32).count_examples("all") == 4
