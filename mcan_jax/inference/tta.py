"""Test-time augmentation (TTA) with the four flips of an image, for NumPy and JAX arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

FLIP_AXES = ((), (1,), (2,), (1, 2))


class Logits(NamedTuple):
    """A model's outputs for one image or, with a leading axis, for a batch."""

    views: Any  # [view_count, size, size]: the logits of each TTA view, aligned with the image.
    slope: Any  # [size, size]: the decrease in the logits per unit of level.

    def at_level(self, level: float) -> Any:
        """Returns the mean logits at `level`. A higher level gives a tighter mask."""
        return self.views.mean(-3) - self.slope * level


def predict_with_tta(forward: Callable[[Any], tuple[Any, Any]], images: Any, *, flips: bool) -> Logits:
    """Runs `forward` on the TTA views of a batch.

    Args:
        forward: Maps a batch of images to its logits and their slopes.
        images: [batch, size, size, 3].
        flips: If False, the only view is the image itself.
    """
    if not flips:
        logits, slopes = forward(images)
        return Logits(logits[:, None], slopes)
    xp = images.__array_namespace__()

    def undo_flips(outputs: Any) -> Any:
        return xp.stack(list(map(xp.flip, xp.split(outputs, len(FLIP_AXES)), FLIP_AXES, strict=True)), 1)

    logits, slopes = forward(xp.concatenate([xp.flip(images, axes) for axes in FLIP_AXES]))
    return Logits(undo_flips(logits), undo_flips(slopes).mean(1))
