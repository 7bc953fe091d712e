"""Decodes each image once per preparation, although the duplicate search reads all before any is stored."""

import hashlib
import os
import threading
from typing import IO, Any, NamedTuple

import numpy as np

from lesion_io.errors import DataError, wrap_read_errors
from lesion_io.file_listing import SourceFile
from lesion_io.images import decoding

SEARCH_SIZE = 128  # Fixed, so that every model gets the same split.


class ImageFileInfo(NamedTuple):
    shape: tuple[int, int]  # The height and width of the EXIF-transposed image.
    orientation: int
    sha256: Any  # The hashlib object of the file's bytes, to be updated with the mask's.


class ImageReader:
    """Caches the images that the duplicate search decodes until they are stored. It is thread-safe.

    Args:
        size: The height and width that images are stored at.
        cache_file: An empty temporary file for the cached pixels, so that memory does not limit their count.
    """

    def __init__(self, size: int, cache_file: IO[bytes]) -> None:
        self.size, self._cache_file, self._lock = size, cache_file, threading.Lock()
        self._cached: dict[SourceFile, tuple[int, ImageFileInfo]] = {}  # With the offset in `cache_file`.

    def read_for_search(self, file: SourceFile) -> np.ndarray:
        """Returns the image at SEARCH_SIZE, and caches it at `size`."""
        try:
            (pixels, search_pixels), info = _decode_image(file, [self.size, SEARCH_SIZE])
        except DataError:  # read_for_storage reports the error. A black image matches no other.
            return np.zeros((SEARCH_SIZE, SEARCH_SIZE, 3), np.uint8)
        with self._lock:
            self._cache_file.seek(0, os.SEEK_END)
            self._cached[file] = self._cache_file.tell(), info
            self._cache_file.write(pixels.tobytes())
        return search_pixels

    def read_for_storage(self, file: SourceFile) -> tuple[np.ndarray, ImageFileInfo]:
        """Returns the image at `size`, from the cache if it is there."""
        with self._lock:
            if file in self._cached:
                offset, info = self._cached.pop(file)
                self._cache_file.seek(offset)
                pixels = np.frombuffer(self._cache_file.read(3 * self.size**2), np.uint8)
                return pixels.reshape(self.size, self.size, 3), info
        (pixels,), info = _decode_image(file, [self.size])
        return pixels, info


def _decode_image(file: SourceFile, sizes: list[int]) -> tuple[list[np.ndarray], ImageFileInfo]:
    with wrap_read_errors(file.path):
        encoded = file.read()
        resized, shape, orientation = decoding.decode_at_sizes(encoded, sizes)
    return resized, ImageFileInfo(shape, orientation, hashlib.sha256(encoded))
