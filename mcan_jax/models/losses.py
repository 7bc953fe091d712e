"""Segmentation losses.

Each takes logits and ground-truth masks, both [batch, height, width], and returns one loss per image. A mask
is 1 for lesion and 0 for background, or a probability.
"""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from lesion_io.errors import UserError
from mcan_jax import user_code
from mcan_jax.models.interface import OutputMaps

SPATIAL_AXES = (1, 2)
NON_EDGE_WEIGHT = 1.1  # PiDiNet's class-balancing factor for non-edge pixels.


def cross_entropy(logits: Array, masks: Array, *, weights: Array | float = 1.0) -> Array:
    """Computes the binary cross-entropy (BCE): the mean over pixels of −w (y log p + (1 − y) log(1 − p)).

    Args:
        logits: [batch, height, width]. p is their sigmoid.
        masks: y, with the same shape.
        weights: w, a scalar or one weight per pixel.

    Returns:
        The per-image loss, [batch].

    Example:
        >>> round(float(cross_entropy(jnp.zeros((1, 2, 2)), jnp.ones((1, 2, 2)))[0]), 3)
        0.693
    """
    return (weights * (_softplus(logits) - logits * masks)).mean(SPATIAL_AXES)


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    """Replaces `jax.nn.softplus`, whose log1p XLA does not vectorize on a CPU."""
    return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def dice(logits: Array, masks: Array, *, smoothing: float = 1.0) -> Array:
    """Computes the soft Dice loss, 1 − (2 Σpy + ε) / (Σp + Σy + ε).

    Optax's Dice loss adds ε before doubling, unlike the MCAN and LCAUnet papers.

    Args:
        logits: [batch, height, width]. p is their sigmoid.
        masks: y, with the same shape.
        smoothing: ε, which makes the loss 0 if both the mask and the prediction are empty.

    Returns:
        The per-image loss, [batch].

    Example:
        >>> dice(jnp.zeros((1, 2, 2)), jnp.ones((1, 2, 2)), smoothing=2.0).tolist()
        [0.25]

    References:
        Milletari et al., V-Net, 3DV 2016.
    """
    intersection, total = _sum_intersection_and_total(logits, masks)
    return 1 - (2 * intersection + smoothing) / (total + smoothing)


def soft_iou(logits: Array, masks: Array, *, smoothing: float = 1.0) -> Array:
    """Computes the soft IoU loss, 1 − (Σpy + ε) / (Σp + Σy − Σpy + ε). See `dice` for the arguments."""
    intersection, total = _sum_intersection_and_total(logits, masks)
    return 1 - (intersection + smoothing) / (total - intersection + smoothing)


def _sum_intersection_and_total(logits: Array, masks: Array) -> tuple[Array, Array]:
    """Returns Σpy and Σp + Σy for each image."""
    probabilities = jax.nn.sigmoid(logits)
    return (probabilities * masks).sum(SPATIAL_AXES), probabilities.sum(SPATIAL_AXES) + masks.sum(SPATIAL_AXES)


def bce_dice(logits: Array, masks: Array) -> Array:
    """Computes `cross_entropy` plus `dice`, as in the MCAN paper."""
    return cross_entropy(logits, masks) + dice(logits, masks)


def bce_iou(logits: Array, masks: Array) -> Array:
    """Computes `cross_entropy` plus `soft_iou`."""
    return cross_entropy(logits, masks) + soft_iou(logits, masks)


def compute_edge_targets(masks: Array) -> tuple[Array, Array]:
    """Returns each mask minus its 3×3 erosion, and per-pixel weights that balance the classes in the batch."""
    padded = jnp.pad(masks, ((0, 0), (1, 1), (1, 1)), mode="edge")
    edges = masks - jax.lax.reduce_window(padded, jnp.inf, jax.lax.min, (1, 3, 3), (1, 1, 1), "VALID")
    edge_fraction = edges.mean()
    return edges, jnp.where(edges > 0, 1 - edge_fraction, NON_EDGE_WEIGHT * edge_fraction)


@dataclasses.dataclass(frozen=True)
class Loss:
    """Adapts a loss function for training. If it has an `outputs` parameter, it receives all model outputs."""

    function: Callable[..., Array]

    def compute_targets(self, masks: Array) -> OutputMaps:
        """Computes the targets from the `masks` of a full batch, before it is split into micro-batches."""
        return {"mask": masks}

    def __call__(self, outputs: OutputMaps, targets: OutputMaps) -> Array:
        kwargs = {"outputs": outputs} if "outputs" in inspect.signature(self.function).parameters else {}
        losses, batch_size = self.function(outputs["mask"], targets["mask"], **kwargs), len(targets["mask"])
        if jnp.ndim(losses) == 0:
            return jnp.full(batch_size, losses)
        return jnp.reshape(losses, (batch_size, -1)).mean(1)  # Optax's losses are per pixel.


class LossWithEdges(Loss):
    """LCAUnet's loss, which adds a class-balanced BCE for each output whose name starts with "edge"."""

    def compute_targets(self, masks: Array) -> OutputMaps:
        edges, weights = compute_edge_targets(masks)
        return {"mask": masks, "edges": edges, "edge_weights": weights}

    def __call__(self, outputs: OutputMaps, targets: OutputMaps) -> Array:
        edge_losses = [
            cross_entropy(logits, targets["edges"], weights=targets["edge_weights"])
            for name, logits in outputs.items()
            if name.startswith("edge")
        ]
        return super().__call__(outputs, targets) + 0.2 * sum(edge_losses)


def _compute_lcaunet_body_loss(logits: Array, masks: Array) -> Array:
    return 0.6 * dice(logits, masks, smoothing=1e-5) + 0.4 * cross_entropy(logits, masks)


LOSSES = {
    "bce": Loss(cross_entropy),
    "dice": Loss(dice),
    "bce_dice": Loss(bce_dice),
    "bce_iou": Loss(bce_iou),
    "bce_dice_edges": LossWithEdges(_compute_lcaunet_body_loss),
}


def get_loss(name: str) -> Loss:
    """Returns the loss for `name`, which is a key of `LOSSES` or a `module:function` reference."""
    if user_code.is_reference(name):
        return Loss(user_code.load_reference(name))
    if name not in LOSSES:
        raise UserError(f"Unknown loss '{name}'. Use module:function, or one of: {', '.join(LOSSES)}.")
    return LOSSES[name]


def can_use_auxiliary_outputs(name: str) -> bool:
    """Returns whether the loss `name` may depend on outputs other than "mask", without importing user code."""
    return name not in LOSSES or isinstance(LOSSES[name], LossWithEdges)
