"""The predictor that `mcan_jax.load` returns. It connects inference to the prediction store."""

import os
from collections.abc import Iterable
from pathlib import Path

from mcan_jax.geometry.crops import DEFAULT_CROP_OPTIONS, CropOptions
from mcan_jax.inference.prediction import Prediction
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store.output_kinds import parse_output_kinds
from mcan_jax.prediction_store.saving import save_prediction


class SavablePrediction(Prediction):
    """A `Prediction` with a `save` method."""

    def save(
        self,
        path: str | os.PathLike[str] = "predictions",
        *,
        save: str | Iterable[str] = (),
        crop: CropOptions | None = None,
    ) -> Path:
        """Saves the mask. It never overwrites a mask that a person drew or corrected.

        Args:
            path: A .png file for only the mask, or a prediction directory, which also records its measurements.
            save: Additional outputs for a directory: any of overlays, crops, probability, labelme and coco.
            crop: The options for its crop. It implies `save="crops"`.

        Returns:
            The mask's path.

        Example:
            >>> model.predict("lesion.jpg").save("predictions", save="overlays,crops")
            PosixPath('predictions/lesion_segmentation.png')
        """
        kinds = parse_output_kinds(save, crop)
        return save_prediction(self, Path(path).expanduser(), kinds, crop or DEFAULT_CROP_OPTIONS)


class SavablePredictor(Predictor[SavablePrediction]):
    """A `Predictor` whose results have a `save` method."""

    prediction_class = SavablePrediction
