"""The names of the files in a prediction directory, and the optional outputs that `save` selects."""

from collections.abc import Iterable

from lesion_io.errors import UserError
from mcan_jax.geometry.crops import CropOptions

STATE_DIRECTORY = ".mcan"
TABLE_FILE, LESION_TABLE_FILE, COCO_FILE = "predictions.csv", "lesions.csv", "predictions.coco.json"
MASK_SUFFIX, OVERLAY_SUFFIX = "_segmentation.png", "_overlay.png"
# The optional files beside each mask, by kind. COCO is one file for the whole directory.
EXTRA_SUFFIXES = {
    "overlays": OVERLAY_SUFFIX,
    "crops": "_crop.png",
    "jpeg_crops": "_crop.jpg",
    "probability": "_probability.png",
    "labelme": ".json",
}
CROP_KINDS = {"png": "crops", "jpeg": "jpeg_crops"}  # By `CropOptions.format`. An image has at most one.
OUTPUT_KINDS = ("overlays", "crops", "probability", "labelme", "coco")


def parse_output_kinds(save: str | Iterable[str] | None, crop: CropOptions | None = None) -> frozenset[str]:
    """Validates `save`, which lists OUTPUT_KINDS as an iterable or as a comma-separated string.

    Giving `crop` adds "crops".
    """
    if not isinstance(crop, CropOptions | None):
        raise UserError(f"crop must be a CropOptions, such as mcan_jax.CropOptions(size=224), not {crop!r}.")
    names = save.split(",") if isinstance(save, str) else save or ()
    kinds = frozenset(name.strip().lower() for name in names) - {""}
    if unknown := sorted(kinds.difference(OUTPUT_KINDS)):
        raise UserError(f"There is no output {unknown[0]} to save. Choose from {','.join(OUTPUT_KINDS)}.")
    return kinds | {"crops"} if crop else kinds
