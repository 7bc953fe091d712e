"""The editor's routes. Each reads or changes one image's record."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.responses import Response

from lesion_io.errors import UserError
from mcan_jax.geometry import scales
from mcan_jax.geometry.rasterization import encode_runs
from mcan_jax.prediction_store.prediction_directory import REMOVABLE_SOURCES
from mcan_jax.prediction_store.record import UNREADABLE, Record
from mcan_jax.server.app import AsciiJsonResponse
from mcan_jax.server.decoding_pool import PixelBudget
from mcan_jax.server.review import views
from mcan_jax.server.review.contour_routes import create_contour_router
from mcan_jax.server.review.image_repository import ImageRepository
from mcan_jax.server.review.prediction_worker import PredictionWorker
from mcan_jax.server.review.shapes import EditShape, rasterize_shapes


class AcceptRequest(BaseModel):
    expected_checksum: str  # Of the mask that the page last received.


class CorrectRequest(AcceptRequest):
    shapes: list[EditShape]
    accept: bool = False  # Whether a result equal to the model's mask becomes accepted, or stays predicted.


class SetScaleRequest(BaseModel):
    pixels: float = Field(ge=1, lt=1e6)
    millimeters: float = Field(gt=0, lt=1e6)
    scope: Literal["image", "shared"]


class RemoveScaleRequest(BaseModel):
    source: str  # Explicit, so that a retried request does not also remove the next scale in precedence.


class RestoreScalesRequest(BaseModel):
    scales: dict[str, float | None]  # Millimeters per pixel by source. None removes that source's scale.


def create_editing_router(
    repository: ImageRepository, worker: PredictionWorker, pixel_budget: PixelBudget
) -> APIRouter:
    router, directory = APIRouter(prefix="/api/images/{image_id}"), repository.directory
    router.include_router(create_contour_router(repository, worker, pixel_budget))

    @router.get("")
    def get_details(image_id: str) -> Response:
        record, mask = directory.load_mask(repository.get_record(image_id).id)
        return AsciiJsonResponse(_serialize_details(record) | {"runs": encode_runs(mask)})

    @router.get("/jpeg")
    def get_jpeg(image_id: str, max_size: Annotated[int | None, Query(gt=0)] = None) -> Response:
        record = repository.get_record(image_id)
        with pixel_budget.reserve(record.width * record.height):
            content = views.render_jpeg(repository.open_image(record), record, max_size=max_size)
        return Response(content, media_type="image/jpeg")

    @router.get("/thumbnail")
    def get_thumbnail(image_id: str) -> Response:
        record = repository.get_record(image_id)
        with pixel_budget.reserve(record.width * record.height):
            mask = None if record.status == UNREADABLE else directory.read_mask(record)
            content = views.render_thumbnail(repository.open_image(record), record, mask)
        return Response(content, media_type="image/jpeg")

    @router.post("/correct")
    def correct_mask(image_id: str, request: CorrectRequest) -> Response:
        record = repository.get_record(image_id)
        mask = rasterize_shapes(request.shapes, image_shape=(record.height, record.width))
        record = directory.correct(
            record.id, mask, expected_checksum=request.expected_checksum, accept=request.accept
        )
        return AsciiJsonResponse(_serialize_details(record))

    @router.post("/accept")
    def accept_mask(image_id: str, request: AcceptRequest) -> Response:
        record = directory.accept(
            repository.get_record(image_id).id, expected_checksum=request.expected_checksum
        )
        return AsciiJsonResponse(_serialize_details(record))

    @router.post("/set-scale")
    def set_scale(image_id: str, request: SetScaleRequest) -> Response:
        record, mm_per_pixel = repository.get_record(image_id), request.millimeters / request.pixels
        if request.scope == "image":
            record = directory.set_scale(record.id, mm_per_pixel)
        else:
            record = directory.set_shared_scale(record.id, mm_per_pixel)
            # The ruler was measured on this image, so it supersedes an earlier measurement on this image.
            if scales.MANUAL in record.scales:
                next_scale = scales.resolve_scale({**record.scales, scales.MANUAL: None})
                if next_scale and next_scale.source == scales.SHARED:
                    record = directory.remove_scale(record.id, scales.MANUAL)
                else:
                    record = directory.set_scale(record.id, mm_per_pixel)
        return AsciiJsonResponse(_serialize_details(record))

    @router.post("/remove-scale")
    def remove_scale(image_id: str, request: RemoveScaleRequest) -> Response:
        record = directory.remove_scale(repository.get_record(image_id).id, request.source)
        return AsciiJsonResponse(_serialize_details(record))

    @router.post("/restore-scales")
    def restore_scales(image_id: str, request: RestoreScalesRequest) -> Response:
        """Undoes /set-scale or /remove-scale."""
        record = repository.get_record(image_id)
        if unknown_sources := request.scales.keys() - REMOVABLE_SOURCES:
            raise UserError(f"scales has the source {min(unknown_sources)!r}, not one of {REMOVABLE_SOURCES}.")
        for source, mm_per_pixel in request.scales.items():
            if mm_per_pixel is None:
                record = directory.remove_scale(record.id, source)
            elif source == scales.SHARED:
                record = directory.set_shared_scale(record.id, mm_per_pixel)
            else:
                record = directory.set_scale(record.id, mm_per_pixel, source=source)
        return AsciiJsonResponse(_serialize_details(record))

    return router


def _serialize_details(record: Record) -> dict[str, Any]:
    """Returns the summary, and the fields that the editor's panel shows."""
    return views.serialize_summary(record) | {
        "properties": record.measures._asdict(),
        "lesions": [lesion.measures._asdict() | {"isInMask": lesion.in_mask} for lesion in record.lesions],
        "scales": dict(record.scales),
        "pixelAspectRatio": record.aspect_ratio,
    }
