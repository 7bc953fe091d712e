"""`--mode=predict`: predicts for files and directories. A bad file does not stop the others."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from lesion_io.errors import UserError, format_bullet_list
from mcan_jax.geometry.crops import DEFAULT_CROP_OPTIONS, CropOptions
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store.image_matching import has_checksum_suffix
from mcan_jax.prediction_store.input_listing import list_images
from mcan_jax.prediction_store.output_kinds import TABLE_FILE, parse_output_kinds
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory, parse_scale_sources


@dataclasses.dataclass(frozen=True)
class PredictionSummary:
    """What one command did. The counts are of its own images, and `str` formats them for the user."""

    output: Path
    written: int  # Masks that the model has just made.
    kept: int  # Masks that existed already.
    corrected: int
    flagged: int
    renamed: dict[str, str]  # The mask of each image whose own name a different image has.
    problems: list[str]

    def __str__(self) -> str:
        text = f"Masks written to {self.output}: {self.written}."
        if self.kept:
            text += f" Kept from before: {self.kept}."
        if self.corrected:
            text += f" Corrected by a person: {self.corrected}."
        text += f" Flagged for review in {TABLE_FILE}: {self.flagged}."
        if self.renamed:
            file, mask = next(iter(self.renamed.items()))
            text += (
                f"\nImages that share their name with a different image: {len(self.renamed)}. "
                f"Their masks have longer names, such as {mask} for {file}."
            )
        return f"Some files were skipped:{format_bullet_list(self.problems)}\n{text}" if self.problems else text

    def check(self) -> PredictionSummary:
        """Raises a UserError with the whole summary if there were problems."""
        if self.problems:
            raise UserError(str(self))
        return self


def predict_all(
    predictor: Predictor,
    inputs: Sequence[Path],
    output: Path,
    *,
    save: str | Iterable[str] | None = None,
    crop: CropOptions | None = None,
    mm_per_pixel: float | None = None,
    remove_scale: str | Iterable[str] | None = None,
) -> PredictionSummary:
    """Gives each image a mask and a row in a prediction directory, making only what is missing or outdated.

    Args:
        predictor: The model.
        inputs: Images, and directories to search for them.
        output: The prediction directory. Other commands may write to it at the same time.
        save: Additional outputs: any of overlays, crops, probability, labelme and coco.
        crop: The options for crops. It implies `save="crops"`, and replaces crops that have other options.
        mm_per_pixel: The scale of those of these images that have no more specific one.
        remove_scale: The sources of the scales to remove from these images, or "all".

    Returns:
        The counts, and the problem of each file that was skipped.

    Example:
        >>> predict_all(mcan_jax.load(), [Path("images")], Path("predictions"), save="crops,coco").written
        200
    """
    kinds, remove_scales = parse_output_kinds(save, crop), parse_scale_sources(remove_scale)
    directory = PredictionDirectory(output)
    jobs = list_images(inputs, is_own_mask=directory.is_own_mask)
    result = directory.predict_images(
        predictor,
        jobs,
        save=kinds,
        crop=crop or DEFAULT_CROP_OPTIONS,
        mm_per_pixel=mm_per_pixel,
        remove_scales=remove_scales,
        inputs=inputs,
    )
    records = {record.id: record for record in result.records.values()}.values()
    return PredictionSummary(
        output,
        written=len(result.written),
        kept=len(records) - len(result.written),
        corrected=sum(record.is_corrected for record in records),
        flagged=sum(record.review for record in records),
        renamed={
            str(job): each.mask
            for job, each in result.records.items()
            if has_checksum_suffix(each.name, job.name)
        },
        problems=list(dict.fromkeys(result.problems)),
    )
