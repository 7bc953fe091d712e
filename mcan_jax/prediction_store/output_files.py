"""Signs JSON outputs, and detects whether an output file may be overwritten."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from lesion_io.images import signed_jpeg, signed_png

JsonDocument = dict[str, Any]


def encode_signed_json(document: JsonDocument) -> bytes:
    return json.dumps(document | {signed_png.SIGNATURE_KEY: _compute_checksum(document)}).encode()


def is_unmodified_json(content: bytes) -> bool:
    """Returns whether `content` came from `encode_signed_json` and still has the same values."""
    try:
        document = json.loads(content)
    except ValueError, RecursionError:
        return False
    if not isinstance(document, dict):
        return False
    return bool(document.pop(signed_png.SIGNATURE_KEY, None) == _compute_checksum(document))


def is_replaceable(path: Path) -> bool:
    """Returns whether `path` does not exist, or is a signed PNG, JPEG or JSON file that is unmodified."""
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file():
        return False
    checks_by_suffix = {".json": is_unmodified_json, ".jpg": signed_jpeg.is_unmodified_jpeg}
    return checks_by_suffix.get(path.suffix, signed_png.is_unmodified_png)(path.read_bytes())


def format_path_conflict(path: Path) -> str:
    return f"Cannot overwrite {path}: it has no valid mcan-jax checksum. Move it, or change --output."


def _compute_checksum(document: JsonDocument) -> str:
    return f"{zlib.crc32(json.dumps(document).encode()):08x}"
