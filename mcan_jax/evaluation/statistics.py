"""Bootstrap confidence intervals over images, and the paired significance test."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLE_COUNT, SEED = 2000, 0
BOOTSTRAP_DESCRIPTION = (
    f"95 % percentile bootstrap over images, with {RESAMPLE_COUNT:,} resamples and seed {SEED}"
)
TIE_DECIMALS = 12  # Differences are rounded to this precision, so that rounding errors are not ranked.


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # The 95 % confidence interval. None for a single image.


def estimate_statistics(
    table: np.ndarray, statistics_fn: Callable[[np.ndarray], Mapping[str, float]]
) -> dict[str, Estimate]:
    """Returns each value of `statistics_fn(table)` with its interval. `table` has one row per image."""
    values = statistics_fn(table)
    if len(table) < 2:
        return {name: Estimate(value, None) for name, value in values.items()}
    lows, highs = stats.bootstrap(
        (np.arange(len(table)),),
        lambda indices: np.array(list(statistics_fn(table[indices]).values())),
        n_resamples=RESAMPLE_COUNT,
        batch=100,
        vectorized=False,
        method="percentile",
        rng=SEED,
    ).confidence_interval
    return {
        name: Estimate(values[name], (float(low), float(high)))
        for name, low, high in zip(values, lows, highs, strict=True)
    }


def estimate_means(rows: Sequence[Mapping[str, float]]) -> dict[str, Estimate]:
    """Returns the mean of each key over `rows`, with its interval."""
    names = list(rows[0])
    table = np.array([[row[name] for name in names] for row in rows])
    return estimate_statistics(table, lambda sample: dict(zip(names, sample.mean(0).tolist(), strict=True)))


def compute_wilcoxon_p_value(differences: Sequence[float]) -> float:
    """Returns the two-sided p-value of the Wilcoxon signed-rank test, which drops zero `differences`.

    A t-test would assume normal differences, and a few failed images make them heavy-tailed.
    """
    rounded = np.round(differences, TIE_DECIMALS)
    return float(stats.wilcoxon(rounded).pvalue) if np.count_nonzero(rounded) > 1 else 1.0


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Multiplies the smallest of m `p_values` by m, the next by m − 1, and so on, and keeps them monotonic."""
    corrected, running_max = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values).tolist()):
        running_max = max(running_max, min(1.0, (len(p_values) - rank) * p_values[index]))
        corrected[index] = running_max
    return corrected
