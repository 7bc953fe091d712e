"""Writes predictions.coco.json, with one annotation for each lesion.

A new record adds to two arrays. To append in constant time, `images` is followed by spaces in proportion
to its size, and a trailer of fixed length holds the offsets and the checksums of both arrays:

    HEAD image, image [spaces] SEPARATOR annotation, annotation TRAILER
"""

import dataclasses
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from lesion_io.errors import UserError
from lesion_io.filesystem import (
    compute_file_checksum,
    get_stat_signature,
    name_file_in_errors,
    read_optional_bytes,
)
from lesion_io.images.signed_png import SIGNATURE_KEY
from lesion_io.parallel import map_in_threads
from mcan_jax.prediction_store import export_state, mask_analysis, output_files
from mcan_jax.prediction_store.database import Database
from mcan_jax.prediction_store.export_state import ExportState, Snapshot
from mcan_jax.prediction_store.extra_files import LESION_LABEL
from mcan_jax.prediction_store.output_kinds import COCO_FILE
from mcan_jax.prediction_store.record import UNREADABLE, Record
from mcan_jax.prediction_store.record_queries import IN_ID_LIST

_METADATA = {
    "info": {"description": "Lesions segmented by mcan-jax"},
    "licenses": [],
    "categories": [{"id": 1, "name": LESION_LABEL, "supercategory": ""}],
}
HEAD, SEPARATOR = f'{json.dumps(_METADATA)[:-1]}, "images": ['.encode(), b'], "annotations": ['
TRAILER_FORMAT = f'], "{SIGNATURE_KEY}": "%s"}}'.encode()
TRAILER_PATTERN = re.compile(re.escape(TRAILER_FORMAT) % rb"([0-9a-f]{60})")
TRAILER_SIZE = len(TRAILER_FORMAT % bytes(60))
MIN_PADDING_BYTES, PADDING_FRACTION = 4096, 0.25
# An append is not atomic, so it is kept to one small write for each array.
MAX_APPENDED_RECORDS = 16


@dataclasses.dataclass
class _Layout:
    """The trailer's fields."""

    images_end: int = len(HEAD)
    separator_start: int = 0
    images_checksum: int = zlib.crc32(HEAD)
    annotations_checksum: int = 0
    annotation_count: int = 0

    def encode(self) -> bytes:
        return TRAILER_FORMAT % b"".join(b"%012x" % value for value in dataclasses.astuple(self))


def write_coco(
    directory: Path, database: Database, file: BinaryIO, last_id: int, excluded_ids: Collection[int] = ()
) -> None:
    layout = _Layout()
    file.write(HEAD)
    with tempfile.TemporaryFile() as annotations_file:
        for page in export_state.iterate_pages(database, last_id=last_id):
            records = [record for record in page if record.id not in excluded_ids]
            images, annotations = _encode_records(_load_polygons(directory, database, records), layout)
            file.write(images)
            annotations_file.write(annotations)
        padding = MIN_PADDING_BYTES + int(PADDING_FRACTION * layout.images_end)
        layout.separator_start = layout.images_end + padding
        file.write(b" " * padding + SEPARATOR)
        annotations_file.seek(0)
        shutil.copyfileobj(annotations_file, file)
    file.write(layout.encode())


def update_coco_file(directory: Path, database: Database, snapshot: Snapshot, *, create: bool) -> None:
    """Brings the COCO file up to `snapshot`. Without `create`, a missing or edited file is ignored."""
    path = directory / COCO_FILE
    if not create and not os.path.lexists(path):
        return
    with database.read() as connection:
        stored_state = state = export_state.read_export_state(connection, COCO_FILE) or ExportState(COCO_FILE)
    signature = get_stat_signature(path)
    if not signature or signature != state.signature:
        state = ExportState(COCO_FILE, signature, is_foreign=not _is_replaceable(path))
    if not state.is_foreign and not (state.is_appendable(snapshot) and state.last_id >= snapshot.last_id):
        if not (
            state.is_appendable(snapshot)
            and _append_records(directory, database, state.last_id, snapshot.last_id)
        ):
            with export_state.open_partial_file(path) as file:
                write_coco(directory, database, file, snapshot.last_id)
                export_state.replace_with_partial_file(path, file)
        state = ExportState(COCO_FILE, get_stat_signature(path), snapshot.revision, snapshot.last_id)
    if state != stored_state:
        with database.write() as connection:
            export_state.save_export_state(connection, state)
    if state.is_foreign and create:
        raise UserError(output_files.format_path_conflict(path))


def _append_records(directory: Path, database: Database, after_id: int, last_id: int) -> bool:
    """Returns False, and writes nothing, if there are too many records or too little padding."""
    if last_id - after_id > MAX_APPENDED_RECORDS:
        return False
    path = directory / COCO_FILE
    records = [
        each
        for page in export_state.iterate_pages(database, after_id=after_id, last_id=last_id)
        for each in page
    ]
    with name_file_in_errors(path), path.open("r+b", buffering=0) as file:
        trailer_start = file.seek(-TRAILER_SIZE, os.SEEK_END)
        if not (layout := _parse_trailer(old_trailer := file.read())):
            return False
        images_start = layout.images_end
        images, annotations = _encode_records(_load_polygons(directory, database, records), layout)
        if layout.images_end > layout.separator_start:
            return False
        # The file stays valid JSON throughout: it first grows by trailing spaces, which a full disk refuses.
        try:
            if file.write(b" " * len(annotations)) < len(annotations):
                return False
        finally:
            if file.tell() < trailer_start + len(old_trailer) + len(annotations):
                file.truncate(trailer_start + len(old_trailer))
        for offset, content in ((images_start, images), (trailer_start, annotations + layout.encode())):
            file.seek(offset)
            file.write(content)
    return True


def _is_replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not os.path.lexists(path)
    content = path.read_bytes().rstrip(b" ")
    if not (layout := _parse_trailer(content[-TRAILER_SIZE:])):
        return output_files.is_unmodified_json(content)  # As 0.3.0 signed it.
    images, annotations = (
        content[: layout.images_end],
        content[layout.separator_start + len(SEPARATOR) : -TRAILER_SIZE],
    )
    return (zlib.crc32(images), zlib.crc32(annotations)) == (
        layout.images_checksum,
        layout.annotations_checksum,
    )


def _parse_trailer(trailer: bytes) -> _Layout | None:
    match = TRAILER_PATTERN.fullmatch(trailer)
    return _Layout(*(int(match[1][start : start + 12], 16) for start in range(0, 60, 12))) if match else None


def _load_polygons(
    directory: Path, database: Database, records: Sequence[Record]
) -> Iterator[tuple[Record, list[str]]]:
    """Yields the exportable records, each with a JSON text for each lesion of its mask. These are cached."""
    records = [record for record in records if record.status != UNREADABLE and not record.is_image_lost]
    with database.read() as connection:
        ids = json.dumps([record.id for record in records])
        rows = connection.execute(f"SELECT * FROM polygon_cache WHERE {IN_ID_LIST}", (ids,))
        cache = {(record_id, checksum): polygons for record_id, checksum, polygons in rows}

    def trace_mask(record: Record) -> tuple[int, str, bytes] | None:
        content = read_optional_bytes(directory / record.mask)
        if content is None or compute_file_checksum(content) != record.mask_file_checksum:
            return None  # It has just been edited. Taking in that edit invalidates this export.
        mask = mask_analysis.decode_mask(content, directory / record.mask)
        return record.id, record.mask_checksum, mask_analysis.encode_coco_polygons(mask)

    uncached = [record for record in records if (record.id, record.mask_checksum) not in cache]
    if traced := list(filter(None, map_in_threads(trace_mask, uncached))):
        cache |= {(record_id, checksum): polygons for record_id, checksum, polygons in traced}
        with database.write() as connection:
            query = "INSERT OR REPLACE INTO polygon_cache SELECT id, ?2, ?3 FROM records WHERE id = ?1"
            connection.executemany(query, traced)
    for record in records:
        if compressed := cache.get((record.id, record.mask_checksum)):
            try:
                yield record, zlib.decompress(compressed).decode().splitlines()
            except zlib.error:
                with database.write() as connection:
                    connection.execute("DELETE FROM polygon_cache WHERE record_id = ?", (record.id,))
                yield from _load_polygons(directory, database, [record])


def _encode_records(records: Iterable[tuple[Record, list[str]]], layout: _Layout) -> tuple[bytes, bytes]:
    """Returns the text to add to each array, and advances `layout` past it."""
    images: list[str] = []
    annotations: list[str] = []
    for record, mask_polygons in records:
        image = {
            "id": record.id,
            "file_name": record.input_relative_path,
            "width": record.width,
            "height": record.height,
            "status": record.status,  # Without an annotation, only this tells "no lesion" from a miss.
        }
        images.append((", " if images or layout.images_end > len(HEAD) else "") + json.dumps(image))
        remaining_polygons = iter(mask_polygons)
        for number, (properties, excluded_polygons) in enumerate(record.active_lesions, start=1):
            left, top, right, bottom = (value or 0 for value in properties[2:6])
            annotation = {
                "id": layout.annotation_count + 1,
                "image_id": record.id,
                "category_id": 1,
                "iscrowd": 0,
                "area": properties.area,
                "bbox": [left, top, right - left, bottom - top],
                "score": record.confidence or 0.0,
                "status": record.status,
                "lesion": number,
                "in_mask": not excluded_polygons,
            }
            # The polygons are JSON already, and parsing them would take most of the time.
            polygons = excluded_polygons or next(remaining_polygons)
            text = f'{json.dumps(annotation)[:-1]}, "segmentation": {polygons}}}'
            annotations.append((", " if layout.annotation_count else "") + text)
            layout.annotation_count += 1
    image_bytes, annotation_bytes = "".join(images).encode(), "".join(annotations).encode()
    layout.images_end += len(image_bytes)
    layout.images_checksum = zlib.crc32(image_bytes, layout.images_checksum)
    layout.annotations_checksum = zlib.crc32(annotation_bytes, layout.annotations_checksum)
    return image_bytes, annotation_bytes
