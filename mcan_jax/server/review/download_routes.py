"""Routes that download the prediction directory's current tables, masks and COCO file."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, Literal

from fastapi import APIRouter
from starlette.responses import Response, StreamingResponse

from mcan_jax.prediction_store.output_kinds import COCO_FILE, LESION_TABLE_FILE, TABLE_FILE
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory
from mcan_jax.server.review.export_worker import ExportWorker

CHUNK_BYTES = 2**20


def create_download_router(directory: PredictionDirectory, export_worker: ExportWorker) -> APIRouter:
    router = APIRouter(prefix="/download")
    downloads = {
        "table": (directory.write_table, TABLE_FILE, "text/csv"),
        "lesions": (directory.write_lesion_table, LESION_TABLE_FILE, "text/csv"),
        "coco": (directory.write_coco, COCO_FILE, "application/json"),
        "masks": (directory.write_archive, "masks.zip", "application/zip"),
    }

    @router.get("/{kind}")
    def download_file(
        kind: Literal["table", "lesions", "coco", "masks"], reviewed_only: bool = False
    ) -> Response:
        write, filename, media_type = downloads[kind]
        directory.refresh()
        export_worker.flush()  # Imports the columns that a user has edited in the CSV file.
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile())
            write(file, reviewed_only=reviewed_only)
            stack.pop_all()  # On success, _read_chunks closes the file.
        prefix = "reviewed-" if reviewed_only else ""
        headers = {"Content-Disposition": f'attachment; filename="{prefix}{filename}"'}
        return StreamingResponse(_read_chunks(file), headers=headers, media_type=media_type)

    return router


def _read_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
