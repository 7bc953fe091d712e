"""`--mode=serve`: `POST /predict` returns an image's mask and region properties. Nothing is stored."""

import base64
import logging
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from starlette.responses import FileResponse, RedirectResponse, Response

from lesion_io.errors import UserError
from mcan_jax.geometry.crops import CropOptions
from mcan_jax.inference.prediction import Prediction
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store import csv_rows
from mcan_jax.server.app import STATIC_DIRECTORY, AsciiJsonResponse, create_base_app
from mcan_jax.server.decoding_pool import DecodingPool
from mcan_jax.server.listener import Listener
from mcan_jax.server.prediction_schema import REQUEST_BODY, RESPONSES, PredictionQuery, check_parameter_names
from mcan_jax.server.uploads import Upload, receive_upload

DESCRIPTION = "Segments and measures the skin lesions in an image. For research: this is not a medical device."
log = logging.getLogger(__name__)


def serve_predictions(predictor: Predictor, listener: Listener) -> None:
    """Serves the prediction API until Ctrl-C."""
    predictor.predict(np.zeros((8, 8, 3), np.uint8))  # Warm-up, so that no request waits for compilation.
    log.info("POST images to /predict. Ctrl-C stops. The docs are at %s", listener.format_url("/docs"))
    listener.serve(create_prediction_app(predictor, token=listener.token))


def create_prediction_app(predictor: Predictor, *, token: str | None = None) -> FastAPI:
    app = create_base_app(token=token, title="mcan", description=DESCRIPTION)
    pool = DecodingPool()

    @app.post(
        "/predict",
        summary="Segment an image",
        dependencies=[Depends(check_parameter_names)],
        responses=RESPONSES,
        openapi_extra={"requestBody": REQUEST_BODY},
    )
    async def predict(request: Request, query: Annotated[PredictionQuery, Query()]) -> Response:
        """Send a JPEG, PNG, HEIC, DICOM, TIFF or other image as the body, or as the only file of a form."""
        prompt = query.parse_prompt()
        accepts_png = request.headers.get("accept", "").startswith("image/png")

        def create_response(upload: Upload) -> Response:
            try:
                crop = query.parse_crop_options()
                prediction = predictor.predict(
                    upload.content,
                    name=upload.filename.strip() or None,
                    mm_per_pixel=query.mm_per_pixel,
                    **prompt,
                )
            except UserError as error:  # An invalid prompt or crop option.
                raise HTTPException(422, str(error)) from None
            returns_image = query.format in ("png", "crop") or (accepts_png and not query.format)
            if not returns_image:
                return AsciiJsonResponse(_serialize_prediction(prediction, crop))
            if not crop:
                return Response(prediction.encode_mask(), media_type="image/png")
            headers = {"Crop-Source": prediction.crop_source}
            return Response(prediction.encode_crop(crop), headers=headers, media_type=f"image/{crop.format}")

        return await pool.process_upload(await receive_upload(request), create_response)

    @app.get("/docs", include_in_schema=False)
    async def get_docs() -> Response:
        return FileResponse(STATIC_DIRECTORY / "docs" / "index.html")

    @app.get("/", include_in_schema=False)
    async def get_index() -> Response:
        return RedirectResponse("/docs")

    return app


def _serialize_prediction(prediction: Prediction, crop: CropOptions | None) -> dict[str, Any]:
    lesion_rows = zip(csv_rows.format_prediction_lesions(prediction), prediction.lesions, strict=True)
    lesions = [row | {"polygons": lesion.polygons} for row, lesion in lesion_rows]
    fields = csv_rows.format_prediction(prediction, has_crop=bool(crop))
    if crop:
        fields["crop"] = base64.b64encode(prediction.encode_crop(crop)).decode()
    return fields | {"polygons": prediction.polygons, "lesions": lesions}
