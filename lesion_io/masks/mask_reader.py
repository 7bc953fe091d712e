"""Reads a set of mask files: ground truth, or the predictions of any tool."""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence

import numpy as np
from PIL import Image

from lesion_io.errors import AmbiguousMasksError, DataError, format_bullet_list, wrap_read_errors
from lesion_io.file_listing import SourceFile
from lesion_io.masks import binary_masks, mask_encoding, mask_values
from lesion_io.masks.mask_encoding import AmbiguousEncodingError, MaskEncoding
from lesion_io.masks.mask_values import DecodedMask, MaskHistogram
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress


@dataclasses.dataclass(frozen=True)
class LoadedMask:
    """A mask with the bytes and the decoded values of its file."""

    encoded: bytes
    decoded: DecodedMask
    binarized: np.ndarray | None  # None if the file is already white on black.

    def to_array(self) -> np.ndarray:
        """Returns the lesion as bool [height, width]."""
        return self.decoded.pixels > 0 if self.binarized is None else self.binarized

    def to_image_and_png(self) -> tuple[Image.Image, bytes]:
        """Returns the mask as a 0/255 image, and as the PNG that a prepared dataset stores."""
        if self.binarized is None and self.decoded.gray_png:
            return self.decoded.gray_png, self.encoded  # Re-encoding would dominate the preparation time.
        image = binary_masks.to_pil_image(self.to_array())
        return image, binary_masks.encode_stored_mask(image)


class MaskReader:
    """Binarizes a set of masks with one encoding, which it infers from their values.

    Inference takes an extra pass over all files. It is skipped while every file read is black and white.

    Args:
        files: All the masks that will be read.
        value: The number or color that means lesion, for masks whose encoding is ambiguous.
        are_predictions: Whether they are a model's output, so that many gray levels mean probabilities.

    Raises:
        AmbiguousMasksError: If the encoding is ambiguous. It lists the values and names the setting.

    Example:
        >>> files = list_directory_images(Path("masks"))
        >>> reader = MaskReader(files)
        >>> masks = [reader.read(file).to_array() for file in files]
    """

    def __init__(self, files: Sequence[SourceFile], *, value: str = "", are_predictions: bool = False) -> None:
        self._files, self.value, self._are_predictions = files, value.strip(), are_predictions
        self._setting = "data.prediction_value" if are_predictions else "data.lesion_value"
        self._lock, self._by_index = threading.Lock(), True
        self._encoding: MaskEncoding | None = None
        self._error_message = ""
        self._non_mask_files: set[SourceFile] = set()
        self._has_assumed_white_on_black = False
        self._samples: dict[SourceFile, tuple[bytes, DecodedMask]] = {}
        for file in {*files[:1], *files[len(files) // 2 :][:1], *files[-1:]}:
            with contextlib.suppress(DataError):  # `read` reports it.
                self._samples[file] = self._decode_file(file)
        if self.value or not all(decoded.is_black_and_white() for _, decoded in self._samples.values()):
            self._infer_encoding()

    @property
    def inverted_mask_hint(self) -> str:
        """The remedy for masks that look inverted."""
        return (
            "the lesion must be bright and the background dark, or else set the lesion's value, as in "
            f"--config.{self._setting}=0"
        )

    def read(self, file: SourceFile) -> LoadedMask:
        """Reads one of the files. It is thread-safe."""
        encoded, decoded = self._samples.pop(file) if file in self._samples else self._decode_file(file)
        is_black_and_white = decoded.is_black_and_white()
        with self._lock:
            if self._error_message:
                raise AmbiguousMasksError(self._error_message)
            if is_black_and_white and not self._encoding:
                self._has_assumed_white_on_black = True
                return LoadedMask(encoded, decoded, None)
            encoding = self._encoding or self._infer_encoding()
        if file in self._non_mask_files:
            raise DataError(f"{file.path} is not a mask: it has no regions of flat color")
        if decoded.palette is not None and not self._by_index:
            encoded, decoded = self._decode_file(file)
        return LoadedMask(encoded, decoded, encoding.binarize(decoded))

    def _decode_file(self, file: SourceFile) -> tuple[bytes, DecodedMask]:
        with wrap_read_errors(file.path):
            encoded = file.read()
            return encoded, mask_values.decode_mask(encoded, by_index=self._by_index)

    def _infer_encoding(self) -> MaskEncoding:
        histograms = self._compute_histograms(self._files)
        indexed_files = [file for file, histogram in histograms.items() if histogram.palette]
        if indexed_files and not mask_encoding.are_indices_labels(
            [*histograms.values()], lesion_value=self.value
        ):
            self._by_index = False
            histograms |= self._compute_histograms(indexed_files)
        self._non_mask_files = {file for file, histogram in histograms.items() if not self._is_mask(histogram)}
        mask_histograms = list(filter(self._is_mask, histograms.values()))
        self._encoding = mask_encoding.ProbabilityEncoding(255)
        try:
            if mask_histograms:
                self._encoding = mask_encoding.infer_encoding(
                    mask_histograms, lesion_value=self.value, are_predictions=self._are_predictions
                )
            if self._has_assumed_white_on_black and not mask_encoding.is_white_on_black(self._encoding):
                raise AmbiguousEncodingError("some are black and white, but in others white is not the lesion")
        except AmbiguousEncodingError as cause:
            values = format_bullet_list(mask_encoding.describe_values(mask_histograms))
            self._error_message = (
                f"The lesion value of the masks in {self._files[0].path.parent} is ambiguous: {cause}. Their "
                f"most frequent values are:{values}\nSet the lesion's value or color with "
                f"--config.{self._setting}=VALUE. Join several with +, as in 1+2."
            )
            raise AmbiguousMasksError(self._error_message) from None
        return self._encoding

    def _is_mask(self, histogram: MaskHistogram) -> bool:
        may_be_probabilities = histogram.has_non_integers or (self._are_predictions and not histogram.is_color)
        return histogram.has_flat_colors or may_be_probabilities

    def _compute_histograms(self, files: Sequence[SourceFile]) -> dict[SourceFile, MaskHistogram]:
        def compute_histogram(file: SourceFile) -> MaskHistogram | None:
            with contextlib.suppress(DataError):  # `read` reports it.
                return mask_values.compute_histogram(self._decode_file(file)[1])
            return None

        results = track_progress(
            map_in_threads(compute_histogram, files), label="Reading masks", total=len(files)
        )
        return {file: histogram for file, histogram in zip(files, results, strict=True) if histogram}
