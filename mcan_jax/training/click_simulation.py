"""Simulates a user's clicks on one training example, on the device.

An example may start with a selection click: a positive click that makes one of its lesions the target.
Corrective clicks follow in rounds, each near the deepest point of the errors of the latest prediction.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax import ops
from mcan_jax.data.click_encoding import NEGATIVE, PADDING, POSITIVE

SELECTION_PROBABILITY = 0.5
SELECTION_ONLY_PROBABILITY = 0.4  # That no corrective click follows a selection click.
CORRECTION_COUNT_PROBABILITIES = (0.3, 0.3, 0.25, 0.15)  # Of 1, 2, 3 and 4 corrective clicks.
MAX_CORRECTIONS = len(CORRECTION_COUNT_PROBABILITIES)
ROUND_COUNT = 2  # Each costs a forward pass.
UNUSED = -1  # The round of a slot that gets no corrective click.
GRID_SIZE = 64  # Distances and components are computed on masks subsampled to about this size.
MIN_DEPTH_WEIGHT = 0.5  # A click maximizes the depth times a random weight between this value and 1.


class SimulatedClicks(NamedTuple):
    """Slot 0 is the selection click, and the other MAX_CORRECTIONS slots are corrective clicks."""

    points: Array  # float32 [slots, 2]: (x, y), as `encode_clicks` takes them
    labels: Array  # int32 [slots]: PADDING until the slot has a click
    rounds: Array  # int32 [slots]: the round that fills the slot, or UNUSED


def initialize_clicks(key: Array, mask: Array, is_prompted: Array) -> tuple[SimulatedClicks, Array]:
    """Plans an example's clicks, and places its selection click if it has one.

    Args:
        key: The example's PRNG key.
        mask: float [height, width]: the ground truth, from 0 to 1.
        is_prompted: If false, the example gets no click.

    Returns:
        The clicks, and the target: `mask`, without the other lesions if there is a selection click.
    """
    grid = _subsample_mask(mask > 0.5)
    selection, selection_only, count, anchor_x, anchor_y, position = jax.random.uniform(key, (6,))
    has_selection = is_prompted & grid.any() & (selection < SELECTION_PROBABILITY)
    has_corrections = is_prompted & ~(has_selection & (selection_only < SELECTION_ONLY_PROBABILITY))
    correction_count = has_corrections * (1 + (count > np.cumsum(CORRECTION_COUNT_PROBABILITIES)[:-1]).sum())

    # The lesion nearest to a random point, so that small lesions are selected about as often as large ones.
    points = _get_grid_points(mask.shape)
    distances = jnp.where(grid, ((points - jnp.stack([anchor_x, anchor_y])) ** 2).sum(-1), jnp.inf)
    component = _flood_fill(grid & (distances == distances.min()), grid)
    cumulative_weights = jnp.cumsum(compute_squared_depth(component).ravel())
    point = points.reshape(-1, 2)[jnp.argmax(cumulative_weights > position * cumulative_weights[-1])]

    slots = np.arange(1 + MAX_CORRECTIONS)
    is_correction = (slots > 0) & (slots <= correction_count)
    clicks = SimulatedClicks(
        points=jnp.broadcast_to(point, (len(slots), 2)),
        labels=jnp.where((slots == 0) & has_selection, POSITIVE, PADDING),
        rounds=jnp.where(is_correction, (slots - 1) * ROUND_COUNT // jnp.maximum(correction_count, 1), UNUSED),
    )
    is_other_lesion = _upsample_mask(_dilate_mask(grid & ~component) & ~component, mask.shape)
    return clicks, jnp.where(has_selection & is_other_lesion, 0, mask)


def add_corrective_clicks(
    key: Array, clicks: SimulatedClicks, predicted: Array, ground_truth: Array, round_index: Array
) -> SimulatedClicks:
    """Fills the slots of `round_index`: a positive click on a false negative, a negative on a false positive.

    `predicted` and `ground_truth` are bool [height, width]. A slot stays PADDING if no error remains.
    """
    points = _get_grid_points(ground_truth.shape)
    predicted, ground_truth = _subsample_mask(predicted), _subsample_mask(ground_truth)
    errors = jnp.stack([ground_truth & ~predicted, predicted & ~ground_truth])
    depth = jnp.sqrt(jax.vmap(compute_squared_depth)(errors).max(0))
    weights = jax.random.uniform(jax.random.fold_in(key, round_index), depth.shape, minval=MIN_DEPTH_WEIGHT)
    grid_size, labels = len(depth), jnp.where(ground_truth, POSITIVE, NEGATIVE).ravel()

    def fill_slot(scores: Array, slot: SimulatedClicks) -> tuple[Array, SimulatedClicks]:
        index = jnp.argmax(scores)
        is_filled = (slot.rounds == round_index) & (scores.ravel()[index] > 0)
        point = points.reshape(-1, 2)[index]
        # The round's next click must not address the same part of the error.
        is_near = jnp.linalg.norm(points - point, axis=-1) * grid_size < 2 * depth.ravel()[index] + 3
        slot = slot._replace(
            points=jnp.where(is_filled, point, slot.points),
            labels=jnp.where(is_filled, labels[index], slot.labels),
        )
        return jnp.where(is_filled & is_near, 0, scores), slot

    return jax.lax.scan(fill_slot, depth * weights, clicks)[1]


def compute_squared_depth(mask: Array) -> Array:
    """Returns each pixel's squared Euclidean distance to the background, which includes the image's outside."""

    def transform_rows(costs: Array) -> Array:
        positions = np.arange(len(costs), dtype=np.float32)
        squared_offsets = (positions[:, None] - positions) ** 2
        to_outside = np.minimum(positions + 1, len(costs) - positions) ** 2
        return jnp.minimum((squared_offsets[:, :, None] + costs[:, None]).min(0), to_outside[:, None])

    return transform_rows(ops.barrier(transform_rows(jnp.where(mask, jnp.inf, 0)).T)).T


def _get_stride(shape: tuple[int, ...]) -> int:
    return max(min(shape) // GRID_SIZE, 1)


def _subsample_mask(mask: Array) -> Array:
    stride = _get_stride(mask.shape)
    return mask[stride // 2 :: stride, stride // 2 :: stride]


def _upsample_mask(grid: Array, shape: tuple[int, ...]) -> Array:
    rows, columns = (
        np.minimum(np.arange(size) // _get_stride(shape), grid_size - 1)
        for size, grid_size in zip(shape, grid.shape, strict=True)
    )
    return grid[rows][:, columns]


def _get_grid_points(shape: tuple[int, ...]) -> Array:
    """Returns the (x, y) of each pixel that `_subsample_mask` keeps, as fractions: [rows, columns, 2]."""
    stride = _get_stride(shape)
    y, x = ((np.arange(stride // 2, size, stride, dtype=np.float32) + 0.5) / size for size in shape)
    return jnp.asarray(np.stack(np.meshgrid(x, y), -1))


def _dilate_mask(mask: Array) -> Array:
    """Dilates with a 3×3 square."""
    padded = jnp.pad(mask, 1)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    return rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:]


def _flood_fill(seed: Array, mask: Array) -> Array:
    """Returns the 8-connected components of `mask` that contain a pixel of `seed`."""

    def grow_region(state: tuple[Array, Array]) -> tuple[Array, Array]:
        region, _ = state
        grown = _dilate_mask(region) & mask
        return grown, (grown != region).any()

    return jax.lax.while_loop(lambda state: state[1], grow_region, (seed, jnp.array(True)))[0]
