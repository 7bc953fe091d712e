"""Predicts masks from images."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from lesion_io.errors import DataError, UserError
from lesion_io.images.input_image import ImageLike, InputImage
from lesion_io.parallel import map_in_threads
from mcan_jax.geometry import scales
from mcan_jax.geometry.region_properties import make_square_spacing
from mcan_jax.geometry.scales import Scale
from mcan_jax.inference import postprocessing
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.inference.prediction import Prediction
from mcan_jax.inference.prompted_segmentation import segment_with_prompt
from mcan_jax.inference.prompts import Prompt, parse_prompt
from mcan_jax.storage.model_file import TrainedModel


class Predictor[Result: Prediction = Prediction]:
    """One model, or the mean of several models' probabilities and thresholds. Thread-safe and picklable."""

    prediction_class: ClassVar[type[Prediction]] = Prediction

    def __init__(self, models: Sequence[TrainedModel]) -> None:
        self._models = models
        self.ensemble = Ensemble(models)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._models,)  # Sessions and compiled programs cannot be pickled.

    @property
    def threshold(self) -> float:
        """The minimum probability of a lesion pixel."""
        return self.ensemble.threshold

    @property
    def supports_points(self) -> bool:
        """Whether `predict` accepts `points`, as the default model does. A `box` works with every model."""
        return self.ensemble.supports_points

    def predict(
        self,
        image: ImageLike | InputImage,
        *,
        points: ArrayLike | None = None,
        point_labels: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mm_per_pixel: float | None = None,
        name: str | None = None,
    ) -> Result:
        """Segments the lesion in an image.

        Args:
            image: A path, a file's bytes, an open file, a PIL image, or an RGB array [height, width, 3] of
                uint8 or of floats from 0 to 1.
            points: (x, y) pairs, in pixels of the EXIF-transposed image, that select or correct a lesion.
            point_labels: For each point, 1 if the mask must contain it (the default), or 0 if it must not.
            box: (left, top, right, bottom) around the lesion to segment, in the same pixels.
            mm_per_pixel: The image's scale, for measurements in millimeters. A DICOM file may have its own.
            name: The name under which the result is saved. The default is the name of the image's file.

        Returns:
            The prediction, at the size of the EXIF-transposed image.

        Raises:
            DataError: If the image cannot be decoded.
            UserError: If an argument is invalid, or if there are points and `supports_points` is False.

        Example:
            >>> model = mcan_jax.load()
            >>> model.predict("lesion.jpg", mm_per_pixel=0.01).measures.diameter_mm
            >>> model.predict("back.jpg", points=[(412, 305), (520, 310)], point_labels=[1, 0]).mask
            >>> model.predict("back.jpg", box=(350, 240, 480, 370)).mask
        """
        scale = _parse_scale(mm_per_pixel, scales.ARGUMENT)
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise UserError(f'name must be a non-empty string, such as "ISIC_0000001", not {name!r}.')
        image = image if isinstance(image, InputImage) else InputImage(image, name=name or "")
        has_prompt = any(argument is not None for argument in (points, point_labels, box))
        prompt = parse_prompt(points, point_labels, box, shape=image.read_shape()) if has_prompt else None
        return self._predict(image, scale, prompt=prompt, name=name)

    def predict_many(
        self, images: Iterable[ImageLike], *, mm_per_pixel: float | None = None
    ) -> Iterator[Result]:
        """Predicts on all cores. It prefetches only a few images, so memory use is constant.

        Args:
            images: An iterable of the image types that `predict` accepts.
            mm_per_pixel: The scale of every image that has no calibrated DICOM scale.

        Returns:
            The predictions, in input order. An unreadable image raises its error at its position. If the caller
            catches it, the iterator continues with the next image.

        Example:
            >>> for result in mcan_jax.load().predict_many(Path("images").glob("*.jpg")):
            ...     print(result.path, result.measures.area)
        """
        if isinstance(images, str | bytes | os.PathLike):
            raise UserError(
                'predict_many takes several images, such as a list or Path("images").glob("*.jpg").'
            )
        scale = _parse_scale(mm_per_pixel, scales.COMMAND)

        def try_predict(image: InputImage | Exception) -> Result | Exception:
            try:
                return image if isinstance(image, Exception) else self._predict(image, scale)
            except DataError as error:
                return error

        # Unlike a generator, `map` can continue after an exception.
        return map(_raise_if_error, map_in_threads(try_predict, map(_try_open_image, images)))

    def _predict(
        self, image: InputImage, scale: Scale | None, *, prompt: Prompt | None = None, name: str | None = None
    ) -> Result:
        create_prediction: Callable[..., Any] = functools.partial(
            self.prediction_class,
            name=name or image.name or None,
            image=image,
            model_checksum=self.ensemble.checksum,
            threshold=self.threshold,
            given_scale=scale,
        )
        if prompt:
            result = segment_with_prompt(self.ensemble, image, prompt, shape=image.read_shape())
            return create_prediction(
                mask=result.mask,
                confidence=result.confidence,
                review=result.review,
                low_res_probability=result.probability,
                viewport=result.viewport,
            )
        decoded_by_size = {size: image.decode_resized(size) for size in self.ensemble.image_sizes}
        _, shape = decoded_by_size[max(decoded_by_size)]
        segmentation = self.ensemble({size: pixels for size, (pixels, _) in decoded_by_size.items()})
        mask = postprocessing.compute_mask(segmentation.probability, shape=shape, threshold=self.threshold)
        is_empty = not mask.any()  # A tiny component can vanish when the probability map is resized.
        return create_prediction(
            mask=mask,
            confidence=0.0 if is_empty else segmentation.confidence,
            review=is_empty or segmentation.review,
            low_res_probability=segmentation.probability,
            excluded_probability=segmentation.excluded_probability,
        )


def _parse_scale(mm_per_pixel: float | None, source: str) -> Scale | None:
    spacing = make_square_spacing(mm_per_pixel)
    return Scale(spacing[1], source) if spacing else None


def _try_open_image(image: ImageLike) -> InputImage | Exception:
    """Copies `image` before the iterable advances, which may close the file or reuse the array."""
    try:
        return InputImage(image)
    except (DataError, UserError) as error:
        return error


def _raise_if_error[Result](result: Result | Exception) -> Result:
    if isinstance(result, Exception):
        raise result
    return result
