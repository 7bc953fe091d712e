"""The routes that add images to a review, remove them, and restore them."""

import threading
import weakref
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel
from starlette.responses import Response

from lesion_io.images.input_image import InputImage
from mcan_jax.server.app import AsciiJsonResponse
from mcan_jax.server.decoding_pool import DecodingPool
from mcan_jax.server.review import views
from mcan_jax.server.review.image_repository import ImageRepository
from mcan_jax.server.review.prediction_worker import PredictionWorker
from mcan_jax.server.review.upload_files import select_image_paths
from mcan_jax.server.uploads import Upload, receive_upload


class SelectUploadsRequest(BaseModel):
    paths: list[str]  # Each starts with the dropped directory's name, if it is in one.


def create_gallery_router(
    repository: ImageRepository, worker: PredictionWorker, pool: DecodingPool
) -> APIRouter:
    router, directory = APIRouter(prefix="/api"), repository.directory
    locks_by_identity = weakref.WeakValueDictionary[str, threading.Lock]()

    def add_unless_duplicate(upload: Upload) -> dict[str, Any]:
        image = InputImage(upload.content)
        # The lock keeps two concurrent uploads of one image from both being added.
        with locks_by_identity.setdefault(image.compute_identity(), threading.Lock()):
            duplicate = repository.find_duplicate(image)
            del image  # It holds the decoded pixels.
            # Restoring a record that is not removed leaves it unchanged.
            record = directory.restore_image(duplicate.id) if duplicate else worker.add_upload(upload)
        return views.serialize_summary(record) | {"isDuplicate": bool(duplicate and not duplicate.is_removed)}

    @router.post("/select-uploads")
    def select_uploads(request: SelectUploadsRequest) -> list[bool]:
        return select_image_paths(request.paths)

    @router.post("/images")
    async def add_image(request: Request, name: str = "") -> Response:
        """`name` replaces a form's file name, in which browsers escape quotes irreversibly."""
        upload = await receive_upload(request)
        upload = upload._replace(filename=name or upload.filename)
        return AsciiJsonResponse(await pool.process_upload(upload, add_unless_duplicate))

    @router.post("/images/{image_id}/remove")
    def remove_image(image_id: str) -> None:
        directory.remove_image(repository.get_record(image_id).id)

    @router.post("/images/{image_id}/restore")
    def restore_image(image_id: str) -> None:
        directory.restore_image(repository.get_record(image_id).id)

    return router
