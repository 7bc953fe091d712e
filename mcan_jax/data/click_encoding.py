"""Encodes clicks as model input channels. It works on NumPy and JAX arrays, and does not import JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np

POSITIVE, NEGATIVE, PADDING = 1, 0, -1  # Click labels: lesion, background, and an unused slot.
# The Gaussians' standard deviations, as fractions of the image size. Trained weights depend on them.
CLICK_SIGMAS = (1 / 64, 1 / 10)
CLICK_CHANNELS = 2 * len(CLICK_SIGMAS)
MAX_EXPONENT = 30  # Larger exponents give subnormal floats, which are slow on a CPU.


def accepts_clicks(model_config: Mapping[str, Any]) -> bool:
    """Returns whether the model that `model_config` (`config.model`) describes is trained with clicks."""
    return model_config.get("clicks") is True


def encode_clicks(points: Any, labels: Any, *, size: int) -> Any:
    """Returns the click maps: per label and sigma, the maximum over its clicks of exp(−distance² / 2σ²).

    Args:
        points: float32 [..., count, 2]. Each is (x, y), as fractions of the image's width and height.
        labels: int [..., count]. Each is POSITIVE, NEGATIVE or PADDING.
        size: The model's input size in pixels.

    Returns:
        float32 [..., size, size, CLICK_CHANNELS]: positive narrow and wide, then negative narrow and wide.

    Example:
        >>> maps = encode_clicks(np.float32([[0.75, 0.25]]), np.array([POSITIVE]), size=2)
        >>> maps[0, 1].tolist()
        [1.0, 1.0, 0.0, 0.0]
    """
    xp = points.__array_namespace__()
    pixel_centers = (np.arange(size, dtype=np.float32) + 0.5) / size
    squared_offsets = (pixel_centers - points[..., None]) ** 2  # [..., count, 2, size]
    channels = []
    for label in (POSITIVE, NEGATIVE):
        for sigma in CLICK_SIGMAS:
            gaussians = xp.exp(-xp.minimum(squared_offsets / (2 * sigma**2), MAX_EXPONENT))
            along_x, along_y = gaussians[..., 0, :] * (labels == label)[..., None], gaussians[..., 1, :]
            channels.append(xp.max(along_y[..., :, None] * along_x[..., None, :], axis=-3))
    return xp.stack(channels, axis=-1)
