"""The query parameters and responses of `POST /predict`, and their OpenAPI descriptions."""

from typing import Annotated, Any, Literal

from fastapi import HTTPException, Request
from pydantic import BaseModel, Field

from lesion_io.errors import UserError
from mcan_jax.geometry.crops import DEFAULT_CROP_OPTIONS, CropOptions, create_crop_options
from mcan_jax.server import limits

Polygons = Annotated[list[list[list[float]]], Field(description="Each region's [x, y] vertices, largest first")]


class PredictionQuery(BaseModel):
    format: Literal["json", "png", "crop"] | None = Field(
        None, description="json (the default); png for the mask, as with Accept: image/png; or crop"
    )
    mm_per_pixel: float | None = Field(None, gt=0, lt=1000, description="The image's scale")
    point: list[str] = Field(
        [],
        description="x,y or x,y,label in pixels. Label 1 (the default) is lesion, 0 is background. Repeatable",
    )
    box: str | None = Field(None, description="left,top,right,bottom in pixels, around one lesion")
    crop_margin: float | None = Field(
        None, description="The crop's padding, as a fraction of the lesion's longer side (default 0.15)"
    )
    crop_square: bool | None = Field(None, description="Whether the crop is square")
    crop_size: int | None = Field(None, description="The exact width and height of a square crop")
    crop_format: str | None = Field(None, description="png (the default) or jpeg")

    def parse_crop_options(self) -> CropOptions | None:
        """Returns None unless the request asks for a crop, with `format` or any crop parameter."""
        options = create_crop_options(
            margin=self.crop_margin, square=self.crop_square, size=self.crop_size, format=self.crop_format
        )
        if options and self.format == "png":
            raise UserError("format=png returns the mask, which takes no crop parameter. Use format=crop.")
        return options or (DEFAULT_CROP_OPTIONS if self.format == "crop" else None)

    def parse_prompt(self) -> dict[str, Any]:
        """Returns the `points`, `point_labels` and `box` arguments of `Predictor.predict`."""
        prompt: dict[str, Any] = {}
        if self.point:
            points = [_parse_numbers("point", text, ("x,y", "x,y,label")) for text in self.point]
            prompt["points"] = [point[:2] for point in points]
            prompt["point_labels"] = [point[2] if len(point) > 2 else 1 for point in points]
        if self.box is not None:
            prompt["box"] = _parse_numbers("box", self.box, ("left,top,right,bottom",))
        return prompt


def _parse_numbers(name: str, text: str, formats: tuple[str, ...]) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if all(len(numbers) != len(fields.split(",")) for fields in formats):
        raise HTTPException(422, f"Invalid {name}={text!r}: expected the numbers {' or '.join(formats)}.")
    return numbers


async def check_parameter_names(request: Request) -> None:
    """Raises a 422 for an unknown or repeated query parameter, which would otherwise be silently ignored."""
    for name in request.query_params:
        if name not in PredictionQuery.model_fields:
            known_names = ", ".join(PredictionQuery.model_fields)
            raise HTTPException(422, f"Unknown query parameter {name!r}. The parameters are {known_names}.")
        if name != "point" and len(request.query_params.getlist(name)) > 1:
            raise HTTPException(422, f"The query parameter {name!r} is repeated. Send it once.")


class _RegionFields(BaseModel):
    area: int = Field(description="In pixels")
    diameter: float | None = Field(description="The maximum Feret diameter, in pixels")
    left: int | None = Field(description="The bounding box. right and bottom are exclusive")
    top: int | None
    right: int | None
    bottom: int | None
    irregularity: float | None = Field(description="perimeter² / (4π area), which is 1 for a disc")
    asymmetry: float | None = Field(description="The fraction outside its own reflections: 0 for an ellipse")
    area_mm2: float | None = Field(description="Null without a scale")
    diameter_mm: float | None


class LesionResponse(_RegionFields):
    """A row of lesions.csv, with the lesion's polygons."""

    lesion: int = Field(description="The rank by area: 1 is the largest")
    in_mask: bool = Field(description="False if predict.one_lesion excludes it from the mask")
    polygons: Polygons


class PredictionResponse(_RegionFields):
    """A row of predictions.csv, with polygons. The diameter and shape are the largest lesion's."""

    file: str = Field(description="The uploaded file's name, or empty for a raw body")
    mask: str = Field(description="The file name that --mode=predict would give the mask")
    confidence: float = Field(description="From 0 to 1. It ranks masks, and is not a probability")
    review: bool = Field(description="Whether a person should check this mask")
    width: int = Field(description="Of the EXIF-transposed image, in pixels")
    height: int
    status: Literal["predicted"]
    mm_per_pixel: float | None = Field(description="The scale of area_mm2 and diameter_mm")
    scale_source: str | None = Field(description="argument, or dicom for a calibrated Pixel Spacing")
    lesion_count: int = Field(description="The length of lesions")
    crop_source: str | None = Field(description="lesion, or center for an empty mask. Null without a crop")
    crop: str | None = Field(None, description="The crop's file in Base64, if a crop parameter was given")
    polygons: Polygons
    lesions: list[LesionResponse] = Field(description="Every lesion found, largest first")


class ErrorResponse(BaseModel):
    detail: str = Field(description="The cause and the remedy")


_BINARY = {"schema": {"type": "string", "format": "binary"}}
_FORM = {"schema": {"type": "object", "properties": {"file": _BINARY["schema"]}, "required": ["file"]}}
_ERROR_DESCRIPTIONS = {
    400: "The image is missing, or the form is malformed.",
    401: "The server requires a token. Send it as Authorization: Bearer TOKEN.",
    403: "The request is cross-origin.",
    408: f"The body stalled for {limits.BODY_TIMEOUT_SECONDS} s.",
    413: limits.BODY_TOO_LARGE,
    422: "The image is unreadable or too large, or a parameter is invalid, unknown or repeated.",
    503: "Too many uploads are pending. Retry after the Retry-After header's seconds.",
}
REQUEST_BODY = {
    "required": True,
    "content": {"application/octet-stream": _BINARY, "multipart/form-data": _FORM},
}
RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "model": PredictionResponse,
        "description": "The result, the mask, or the crop with its source in the Crop-Source header.",
        "content": {"image/png": _BINARY, "image/jpeg": _BINARY},
    },
    **{code: {"model": ErrorResponse, "description": text} for code, text in _ERROR_DESCRIPTIONS.items()},
}
