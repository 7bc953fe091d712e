"""The exceptions for problems that the user can fix, and helpers for their messages.

Every package imports this module, so it imports neither NumPy nor `PIL.Image`.
"""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from PIL import UnidentifiedImageError

DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    RuntimeError,  # Raised by the AVIF and HEIC decoders.
    zipfile.BadZipFile,
    zlib.error,
)
# Images and masks also come in these formats. Errors name the format, instead of "corrupt" or "missing".
UNSUPPORTED_FORMATS = {
    **dict.fromkeys((".npy", ".npz"), "a NumPy array"),
    **dict.fromkeys(
        (".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw"),
        "a camera's RAW file",
    ),
    **dict.fromkeys((".nii", ".nii.gz", ".nrrd", ".mha"), "a medical volume"),
    **dict.fromkeys((".psd", ".xcf"), "an image editor's project"),
    ".mat": "a MATLAB file",
    ".jxl": "JPEG XL",
}


class UserError(ValueError):
    """An invalid argument or setting. The message names the cause and the remedy."""


class DataError(Exception):
    """An input file that cannot be used. The message names the cause and the remedy."""


class AmbiguousMasksError(DataError):
    """The encoding of a set of masks cannot be inferred. No single file is at fault."""


def get_suffix(path: PurePath) -> str:
    """Returns the lower-case suffix of `path`, with both parts for a gzip file, as in ".nii.gz"."""
    return "".join(path.suffixes[-2:] if path.suffix == ".gz" else [path.suffix]).lower()


def format_unsupported_message(format_name: str) -> str:
    return f"it is {format_name}, which is not supported; export it as PNG"


def format_bullet_list(lines: Sequence[str]) -> str:
    return "".join(f"\n  - {line}" for line in lines)


@contextlib.contextmanager
def wrap_read_errors(path: str | PurePath) -> Iterator[None]:
    """Converts read and decode errors to a `DataError` that names `path`, and rejects unsupported suffixes."""
    suffix = get_suffix(PurePath(path))
    if suffix in UNSUPPORTED_FORMATS:
        cause = format_unsupported_message(f"{UNSUPPORTED_FORMATS[suffix]} ({suffix})")
        raise DataError(f"{path} cannot be read: {cause}")
    try:
        yield
    except AmbiguousMasksError:
        raise
    except UnidentifiedImageError:
        raise DataError(f"{path} cannot be read: it is empty, corrupt or not an image") from None
    except MemoryError:
        raise DataError(f"{path} cannot be read: there is not enough memory for it") from None
    except (DataError, *DECODE_ERRORS) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
