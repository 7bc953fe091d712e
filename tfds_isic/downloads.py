"""Locates and downloads the archives of the ISIC challenges."""

import dataclasses
import hashlib
import logging
import math
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import filelock
import requests

from lesion_io import file_listing
from lesion_io.errors import DataError, format_bullet_list
from lesion_io.progress import track_progress

BASE_URL = "https://isic-archive.s3.amazonaws.com/challenges"
MEGABYTE = 10**6
TIMEOUT_SECONDS = 30
RETRY_DELAYS = (1, 2, 5, 15, 30, 60, 120, 300)  # In seconds, after each consecutive failure.
INITIAL_RETRY_DELAYS = (1, 2, 5)  # If no byte has arrived, the machine is probably offline.
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class IsicArchive:
    year: int
    name: str
    size: float  # Approximate, in bytes.
    checksum: str  # As algorithm:hexdigest.

    @property
    def url(self) -> str:
        return f"{BASE_URL}/{self.year}/{self.name}.zip"

    @property
    def megabytes(self) -> int:
        return math.ceil(self.size / MEGABYTE)

    def locate(self, source: Path) -> Path | None:
        """Returns the extracted directory in `source`, which users may have edited, or else the zip file."""
        return next((path for path in (source / self.name, source / f"{self.name}.zip") if path.exists()), None)

    def list_images(self, source: Path) -> list[file_listing.SourceFile]:
        path = self.locate(source)
        if not path:
            return []
        return file_listing.list_directory_images(path) if path.is_dir() else file_listing.list_zip_images(path)


def download_missing(archives: Sequence[IsicArchive], directory: Path) -> None:
    """Downloads the `archives` that `directory` lacks. A file gets its final name only once it is verified."""
    missing = [archive for archive in archives if not archive.locate(directory)]
    if not missing:
        return
    gigabytes = sum(archive.megabytes for archive in missing) / 1000
    log.info("Downloading %d archives, %.1f GB in total, to %s", len(missing), gigabytes, directory)
    directory.mkdir(parents=True, exist_ok=True)
    for index, archive in enumerate(missing):
        try:
            _download_archive(archive, directory)
        except requests.RequestException as error:
            raise DataError(
                f"{archive.name}.zip could not be downloaded ({type(error).__name__}). Run the same command to "
                f"resume. Or download these files to {directory}, or to any directory that you set as "
                "data.source:" + format_bullet_list([remaining.url for remaining in missing[index:]])
            ) from error


def _download_archive(archive: IsicArchive, directory: Path) -> None:
    partial_path = directory / f"{archive.name}.zip.partial"
    with filelock.FileLock(directory / ".lock"):
        if archive.locate(directory):  # Another process downloaded it while this one waited for the lock.
            return
        log.info("Downloading %s.zip (%d MB)", archive.name, archive.megabytes)
        _download_with_retries(archive, partial_path)
        _verify_checksum(archive, partial_path)
        partial_path.replace(directory / f"{archive.name}.zip")


def _download_with_retries(archive: IsicArchive, path: Path) -> None:
    """Retries after any number of dropped connections, as long as `path` grows between them."""
    max_size, delays = 0, iter(INITIAL_RETRY_DELAYS)
    while True:
        try:
            return _resume_download(archive, path)
        except requests.RequestException as error:
            if path.stat().st_size > max_size:
                max_size, delays = path.stat().st_size, iter(RETRY_DELAYS)
            delay = next(delays, None)
            if delay is None or _is_permanent_error(error):
                raise
            log.warning("The download failed (%s). Retrying in %d s.", type(error).__name__, delay)
            time.sleep(delay)


def _is_permanent_error(error: requests.RequestException) -> bool:
    """Returns whether the response has a 4xx status that a retry will not change."""
    if error.response is None:
        return False
    status = error.response.status_code
    is_transient = status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return HTTPStatus.BAD_REQUEST <= status < HTTPStatus.INTERNAL_SERVER_ERROR and not is_transient


def _resume_download(archive: IsicArchive, path: Path) -> None:
    """Appends the missing bytes to `path` with a Range request. TFDS's downloader would restart from zero."""
    with path.open("ab") as file:
        headers = {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
        with requests.get(archive.url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # The file is complete.
                return
            response.raise_for_status()
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # The server ignores Range.
                file.seek(0)
                file.truncate()
            chunks, label = response.iter_content(MEGABYTE), f"Megabytes of {archive.name}"
            initial = file.tell() // MEGABYTE
            file.writelines(track_progress(chunks, label=label, total=archive.megabytes, initial=initial))


def _verify_checksum(archive: IsicArchive, path: Path) -> None:
    algorithm, expected = archive.checksum.split(":")
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, algorithm).hexdigest()
    if actual != expected:
        path.unlink()
        raise DataError(
            f"{archive.url} has the wrong checksum ({algorithm} {actual}, expected {expected}) and was "
            "deleted. Run the command again. If the publisher has changed the file, download the archives "
            "yourself and set data.source to their directory."
        )
