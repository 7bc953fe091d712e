"""Resolves an image's scale from the sources that state one, and converts pixels to millimeters."""

from collections.abc import Mapping
from typing import NamedTuple

from mcan_jax.geometry.region_properties import RegionProperties, Spacing, apply_scale

MANUAL = "manual"  # Set for one image, on the review page or with PredictionDirectory.set_scale.
ARGUMENT = "argument"  # mm_per_pixel of a call that predicts one image.
DICOM = "dicom"  # The file's calibrated Pixel Spacing.
COMMAND = "command"  # mm_per_pixel of a command or call that predicts many images.
SHARED = "shared"  # Set for every image of one pixel size.
SCALE_SOURCES = (MANUAL, ARGUMENT, DICOM, COMMAND, SHARED)  # The most specific first.


class Scale(NamedTuple):
    mm_per_pixel: float  # The width of a pixel. Its height is this times the image's pixel aspect ratio.
    source: str


def resolve_scale(mm_per_pixel_by_source: Mapping[str, float | None]) -> Scale | None:
    """Returns the scale of the most specific of SCALE_SOURCES that has a value, or None."""
    for source in SCALE_SOURCES:
        if mm_per_pixel := mm_per_pixel_by_source.get(source):
            return Scale(mm_per_pixel, source)
    return None


def get_unit_spacing(aspect_ratio: float) -> Spacing:
    """Returns the spacing to measure with before `convert_to_mm`. `aspect_ratio` is pixel height / width."""
    return aspect_ratio, 1.0


def convert_to_mm(properties: RegionProperties, scale: Scale | None, aspect_ratio: float) -> RegionProperties:
    """Converts `properties`, measured with `get_unit_spacing`, to `scale`. None clears the mm values."""
    if not scale:
        return properties._replace(area_mm2=None, diameter_mm=None)
    # At unit spacing, diameter_mm is in pixel widths.
    in_pixel_widths = properties._replace(diameter=properties.diameter_mm)
    return properties._replace(
        area_mm2=apply_scale(properties, scale.mm_per_pixel * aspect_ratio**0.5).area_mm2,
        diameter_mm=apply_scale(in_pixel_widths, scale.mm_per_pixel).diameter_mm,
    )
