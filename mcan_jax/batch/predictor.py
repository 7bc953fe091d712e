"""`BatchPredictor`: a picklable function from a batch of columns to that batch with its predictions."""

import dataclasses
import functools
import os
import threading
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lesion_io.errors import DataError, UserError
from lesion_io.images.input_image import ImageLike, InputImage
from lesion_io.parallel import DEFAULT_THREAD_COUNT, map_in_threads
from mcan_jax import bundled
from mcan_jax.batch import columns
from mcan_jax.config.overrides import Overrides
from mcan_jax.geometry import scales
from mcan_jax.geometry.crops import CROP_SOURCE_COLUMN, DEFAULT_CROP_OPTIONS, CropOptions
from mcan_jax.geometry.region_properties import RegionProperties, make_square_spacing
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store import csv_rows
from mcan_jax.prediction_store.extra_files import encode_extra_image
from mcan_jax.prediction_store.output_kinds import parse_output_kinds
from mcan_jax.prediction_store.record import MISSING, PRESENT, UNREADABLE
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.storage.sources import ModelSource, open_model
from mcan_jax.storage.trust import TrustPolicy

ERROR_COLUMN = "error"
COLUMN_BY_OUTPUT_KIND = {"crops": "crop", "overlays": "overlay", "probability": "probability"}
COLUMN_TYPES: dict[str, type] = {
    **dict.fromkeys(("file", "status", "scale_source", "image_status", CROP_SOURCE_COLUMN, ERROR_COLUMN), str),
    **dict.fromkeys(("mask", *COLUMN_BY_OUTPUT_KIND.values()), bytes),
    **dict.fromkeys(("width", "height", "lesion_count"), int),
    **dict.fromkeys(("confidence", "mm_per_pixel"), float),
    **{name: (*typing.get_args(hint), hint)[0] for name, hint in RegionProperties.__annotations__.items()},
    "review": bool,
}
MAX_CACHED_PREDICTORS = 4
_predictor_lock = threading.Lock()


class BatchPredictor:
    """Appends each image's mask and measurements to a batch, in Ray Data, `datasets`, Dask or a plain call.

    The model is read and checked on construction. Each process that calls a pickled copy loads it once.

    Args:
        model: A bundled model's name, a model file, a run or a hub name. A list of them is an ensemble.
        image_column: The column of images: files' bytes, paths, arrays, PIL images or {"bytes", "path"} rows.
        save: Additional columns of encoded images: any of crops, overlays and probability.
        crop: The geometry and format of the crops. It implies `save="crops"`.
        mm_per_pixel: The scale of every image that has no calibrated DICOM scale.
        overrides: `predict` fields, such as {"predict.level": 1}.
        trust_model_code: As for `mcan_jax.load`.
        thread_count: The number of images to predict at once. The default is OMP_NUM_THREADS, which Ray and
            Dask's distributed scheduler set for their workers, or else the number of cores.

    Raises:
        UserError: If an argument is invalid, or a model is missing, corrupt or references untrusted code.

    Example:
        >>> predictor = mcan_jax.BatchPredictor(crop=mcan_jax.CropOptions(size=224, format="jpeg"))
        >>> predictor({"id": [7], "image": ["lesion.jpg"]})["error"]
        [None]
        >>> ray_dataset.map_batches(predictor)
        >>> hub_dataset.map(predictor, batched=True)
    """

    def __init__(
        self,
        model: ModelSource | Sequence[ModelSource] = bundled.DEFAULT_MODEL,
        image_column: str = "image",
        *,
        save: str | Iterable[str] | None = None,
        crop: CropOptions | None = None,
        mm_per_pixel: float | None = None,
        overrides: Overrides | None = None,
        trust_model_code: bool = False,
        thread_count: int | None = None,
    ) -> None:
        self.output_kinds = sorted(parse_output_kinds(save, crop))
        if unsupported := [kind for kind in self.output_kinds if kind not in COLUMN_BY_OUTPUT_KIND]:
            raise UserError(
                f"A batch has no column for {unsupported[0]}. Choose from {','.join(COLUMN_BY_OUTPUT_KIND)}, "
                "or use --mode=predict."
            )
        if thread_count is not None and thread_count < 1:
            raise UserError(f"thread_count must be 1 or more, not {thread_count}.")
        make_square_spacing(mm_per_pixel)  # Validates it.
        self.image_column, self.mm_per_pixel, self.thread_count = image_column, mm_per_pixel, thread_count
        self.crop = crop or DEFAULT_CROP_OPTIONS
        sources = list(model) if isinstance(model, list | tuple) else [model]
        self._models = _open_models(sources, dict(overrides or {}), TrustPolicy(trust_all=trust_model_code))

    @property
    def settings(self) -> dict[str, Any]:
        """Everything that determines the results, as JSON values, by the name of its flag."""
        return {
            "model": list(self._models.checksums),
            "image-column": self.image_column,
            "save": self.output_kinds,
            "mm-per-pixel": self.mm_per_pixel,
            **{f"crop-{name}": value for name, value in dataclasses.asdict(self.crop).items()},
        }

    def __call__(self, batch: columns.Batch) -> columns.Batch:
        """Returns `batch`, in the same type, with the columns of predictions.csv, those of `save` and `error`.

        `mask` has the bytes of the PNG file. An unreadable image has `error` set, and nulls for its results.
        No input column is replaced: a result that would have its name gets the prefix "predicted_".
        """
        images = columns.read_image_column(batch, self.image_column)
        with _predictor_lock:
            predictor = _create_predictor(self._models)
        predict_row = functools.partial(self._predict_row, predictor)
        rows = list(map_in_threads(predict_row, images, thread_count=self.thread_count or _count_threads()))
        names = (*csv_rows.COLUMNS, *map(COLUMN_BY_OUTPUT_KIND.__getitem__, self.output_kinds), ERROR_COLUMN)
        results = {
            name: columns.TypedColumn([row.get(name) for row in rows], COLUMN_TYPES[name]) for name in names
        }
        return columns.append_columns(batch, results)

    def _predict_row(self, predictor: Predictor, value: Any) -> dict[str, Any]:
        source, name = _split_image_value(value)
        row: dict[str, Any] = {"file": name or None}
        try:
            if source is None:
                raise DataError(f"The column '{self.image_column}' has no image in this row")
            image = InputImage(source, name=name)
            if image.path:
                row["image_status"] = PRESENT if image.stat_signature else MISSING
            return self._compute_results(predictor, image) | row
        except (DataError, UserError) as error:
            return row | {"status": UNREADABLE, ERROR_COLUMN: str(error)}

    def _compute_results(self, predictor: Predictor, image: InputImage) -> dict[str, Any]:
        prediction = predictor.predict(image)
        if self.mm_per_pixel:  # Unlike the argument of `predict`, this scale ranks below a DICOM file's own.
            scale = scales.Scale(float(self.mm_per_pixel), scales.COMMAND)
            prediction = dataclasses.replace(prediction, given_scale=scale)
        results = csv_rows.format_prediction(prediction, has_crop="crops" in self.output_kinds)
        for kind in self.output_kinds:
            results[COLUMN_BY_OUTPUT_KIND[kind]] = (
                prediction.encode_crop(self.crop)
                if kind == "crops"
                else encode_extra_image(kind, prediction.mask, image, prediction)
            )
        return results | {"mask": prediction.encode_mask()}


@dataclasses.dataclass(frozen=True)
class _PicklableModels:
    """Compares by `checksums`, so every unpickled copy finds the same cached predictor."""

    checksums: tuple[str, ...]  # Of the weights and settings.
    # A bundled model stays a name. Any other carries its weights, since a worker may not reach its source.
    models: list[TrainedModel | str] = dataclasses.field(compare=False)
    overrides: Overrides = dataclasses.field(compare=False)


def _open_models(sources: list[Any], overrides: Overrides, trust: TrustPolicy) -> _PicklableModels:
    sources = sources or [bundled.DEFAULT_MODEL]
    models = [open_model(source, trust).with_overrides(overrides) for source in sources]
    names_or_models = [
        source if isinstance(source, str) and source in bundled.BUNDLED_MODELS else model
        for source, model in zip(sources, models, strict=True)
    ]
    return _PicklableModels(tuple(model.compute_checksum() for model in models), names_or_models, overrides)


@functools.lru_cache(MAX_CACHED_PREDICTORS)
def _create_predictor(pickled: _PicklableModels) -> Predictor:
    models = [
        open_model(model).with_overrides(pickled.overrides) if isinstance(model, str) else model
        for model in pickled.models
    ]
    if tuple(model.compute_checksum() for model in models) != pickled.checksums:
        raise UserError("A worker has other bundled weights. Install the same mcan-jax release on every node.")
    return Predictor(models)


def _count_threads() -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit) or 1, DEFAULT_THREAD_COUNT) if limit.isdecimal() else DEFAULT_THREAD_COUNT


def _split_image_value(value: Any) -> tuple[ImageLike | None, str]:
    """Returns the image in a cell, or None for a null, and its name, which may be empty."""
    if isinstance(value, Mapping):
        content, path = value.get("bytes"), value.get("path")
        return path if content is None else content, str(path or "")
    if isinstance(value, str | os.PathLike):
        return value, str(value)
    if isinstance(value, list):  # Arrow and `datasets` return an array as nested lists, without its dtype.
        try:
            array = np.asarray(value)
        except ValueError:
            return None, ""
        is_uint8 = array.dtype.kind == "i" and np.array_equal(array, array.astype(np.uint8))
        return array.astype(np.uint8) if is_uint8 else array, ""
    return None if isinstance(value, float) or type(value).__name__ == "NAType" else value, ""
