"""JPEG files signed with a checksum of their bytes, which tells our outputs from a user's files."""

import io
import zlib

from PIL import Image

from lesion_io.images.signed_png import SIGNATURE_KEY

QUALITY = 95
SIGNATURE_OFFSET = 20  # After the start-of-image marker and the JFIF segment, which must come first.
COMMENT_MARKER = b"\xff\xfe"


def encode_signed_jpeg(image: Image.Image) -> bytes:
    """Encodes an RGB image without chroma subsampling, with the signature as a comment."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=QUALITY, subsampling=0)
    return _insert_signature(buffer.getvalue())


def is_unmodified_jpeg(content: bytes) -> bool:
    """Returns whether `content` is an unchanged output of `encode_signed_jpeg`."""
    signature_end = SIGNATURE_OFFSET + len(_insert_signature(b""))
    return _insert_signature(content[:SIGNATURE_OFFSET] + content[signature_end:]) == content


def _insert_signature(jpeg: bytes) -> bytes:
    comment = f"{SIGNATURE_KEY} {zlib.crc32(jpeg):08x}".encode()
    segment = COMMENT_MARKER + (2 + len(comment)).to_bytes(2) + comment
    return jpeg[:SIGNATURE_OFFSET] + segment + jpeg[SIGNATURE_OFFSET:]
