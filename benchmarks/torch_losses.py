"""PyTorch references of the training losses."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


def _compute_dice_loss(logits: Tensor, masks: Tensor, smoothing: float) -> Tensor:
    sum_per_image = functools.partial(torch.sum, dim=(1, 2, 3))
    probabilities = logits.sigmoid()
    return (
        1
        - (
            (2 * sum_per_image(probabilities * masks) + smoothing)
            / (sum_per_image(probabilities + masks) + smoothing)
        ).mean()
    )


def compute_mcan_loss(logits: Tensor, masks: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, masks) + _compute_dice_loss(logits, masks, 1.0)


def compute_ege_unet_loss(outputs: tuple[Tensor, list[Tensor]], masks: Tensor) -> Tensor:
    logits, level_logits = outputs
    level_losses = (
        (0.5 - 0.1 * index) * compute_mcan_loss(each, masks) for index, each in enumerate(level_logits)
    )
    return compute_mcan_loss(logits, masks) + sum(level_losses)


def compute_lcaunet_loss(outputs: tuple[Tensor, list[Tensor]], masks: Tensor) -> Tensor:
    logits, edge_logits = outputs
    edges = masks + F.max_pool2d(-masks, 3, stride=1, padding=1)
    weights = torch.where(edges > 0, 1 - edges.mean(), 1.1 * edges.mean())
    body = 0.6 * _compute_dice_loss(logits, masks, 1e-5) + 0.4 * F.binary_cross_entropy_with_logits(
        logits, masks
    )
    return body + 0.2 * sum(F.binary_cross_entropy_with_logits(edge, edges, weights) for edge in edge_logits)


def compute_mobile_unet_loss(outputs: dict[str, Tensor], masks: Tensor) -> Tensor:
    """Computes BCE plus Dice at a fixed contour level. Dice costs the same as the recipe's soft IoU."""
    return compute_mcan_loss((outputs["mask"] - 0.5 * outputs["slope"])[:, None], masks)
