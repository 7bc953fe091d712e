"""Labels the 4-connected components of a mask with standard ONNX operators."""

from typing import Any, NamedTuple

import numpy as np

from mcan_jax.exporting.graph_tracing import Value, add_loop, call


class Components(NamedTuple):
    """A label is the index of a component's first row run, in raster order. The background's is 0."""

    runs: Value  # int64 [size × size]: each pixel's run.
    run_labels: Value  # int64 [run_count + 2]: each run's label.
    areas: Value  # float32 [run_count + 2]: each label's pixel count, and 0 for the background.

    def get_labels(self, pixel_indices: Value) -> Value:
        return self.run_labels.take(self.runs.take(pixel_indices))

    def select_pixels(self, labels: Value) -> Value:
        """Returns bool [size × size], which is true for the pixels whose label is in `labels`."""
        matches = call("Equal", self.run_labels.reshape(-1, 1), labels)
        return (matches.astype(np.float32).reduce("Sum", 1) > 0.0).take(self.runs)


def label_components(mask: Value, *, size: int) -> Components:
    """Runs union-find on the row runs of `mask`, bool [size, size]. There are far fewer runs than pixels."""
    is_foreground, values = mask.reshape(-1), mask.astype(np.uint8)
    is_start, is_end = (
        (mask & ~call("Pad", values, [0, shift, 0, -shift]).astype(bool)).reshape(-1) for shift in (1, -1)
    )
    run_counts = call("CumSum", is_start.astype(np.int64), 0)
    runs = run_counts * is_foreground.astype(np.int64)  # Each pixel's run, counted from 1.

    def split_rows(pixels: Value) -> tuple[Value, Value]:
        """Returns all but the last row, and the pixels below them."""
        return pixels.slice(0, -size), pixels.slice(size, size * size)

    # Where two runs first touch, one of them starts.
    (upper_pixels, lower_pixels), (upper_starts, lower_starts) = split_rows(is_foreground), split_rows(is_start)
    is_edge = upper_pixels & lower_pixels & (upper_starts | lower_starts)
    upper_runs, lower_runs = (each.compress(is_edge) for each in split_rows(runs))

    def merge_labels(_: Value, parents: Value) -> tuple[Any, ...]:
        upper, lower = parents.take(upper_runs), parents.take(lower_runs)
        targets, smaller = call("Max", upper, lower), call("Min", upper, lower)
        parents = call("ScatterElements", parents, targets, smaller, reduction="min")
        return (targets > smaller).count_true() > 0.0, parents.take(parents)

    initial_parents = call("Range", 0, run_counts.take(-1) + 2, 1)
    (parents,) = add_loop(size * size, merge_labels, initial_parents)
    lengths = (call("NonZero", is_end) - call("NonZero", is_start) + 1).reshape(-1).astype(np.float32)
    zeros = call("Expand", 0.0, call("Shape", initial_parents))
    areas = call("ScatterElements", zeros, parents.slice(1, -1), lengths, reduction="add")
    return Components(runs, parents, areas)
