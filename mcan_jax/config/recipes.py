"""Recipe fragments that config files share. Users' config files import this module by its path."""

from ml_collections import ConfigDict


def augment_for_any_photo(augment: ConfigDict) -> None:
    """Sets augmentations beyond dermoscopy: small, absent or multiple lesions, letterboxes and darker skin."""
    augment.flip_probability = 0.5
    augment.warp_probability = 0.9
    augment.max_degrees = 180.0
    augment.max_zoom = 1.35
    augment.max_stretch = 1.25
    augment.max_shift = 0.08
    augment.far_probability = 0.2
    augment.empty_probability = 0.04
    augment.second_probability = 0.08
    augment.border = "skin"

    augment.colour_probability = 0.8
    augment.max_brightness = 0.08
    augment.max_contrast = 0.25
    augment.max_tint = 0.1
    augment.max_saturation = 0.35
    augment.darken_probability = 0.15
    augment.shade_probability = 0.3
    augment.blur_probability = 0.2  # Lesion-free crops are upsampled, so blur must not imply "no lesion".

    augment.frame_probability = 0.2
    augment.frame_least_radius = 0.85
    augment.bars_probability = 0.2
