"""Times candidates in alternating rounds, so that changes in machine load affect them equally.

Each candidate runs in its own process, because one library's threads and heap slow down another's. All use
the same allocator settings.
"""

import contextlib
import dataclasses
import logging
import multiprocessing
import pkgutil
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Workload = Callable[[], Any]
ROUND_SECONDS = 1.5
_workload: Workload  # Set in the candidate's process.


@dataclasses.dataclass(frozen=True)
class BenchmarkOptions:
    temp_directory: Path
    round_count: int = 3
    torch_modes: tuple[str, ...] = ("eager",)
    isic_directory: Path | None = None  # Original ISIC images and masks. None selects synthetic ones.
    image_count: int = 200
    has_gpu: bool = False
    has_warm_cache: bool = False
    is_smoke_test: bool = False  # Selects tiny models and data, whose timings are meaningless.

    @property
    def image_kind(self) -> str:
        return "ISIC" if self.isic_directory else "synthetic"


class ResultRow(NamedTuple):
    name: str
    baseline_name: str
    value: float  # In seconds or bytes.
    baseline_value: float | None  # None if the case has no baseline.
    unit: str = "ms"  # For display: ms, s or GB.


class BenchmarkCandidate(NamedTuple):
    factory: str  # A `module:function` in this package that returns the `Workload`.
    kwargs: Mapping[str, Any]


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int  # The process's peak RSS, including compilation.


def compare_candidates(
    candidate: BenchmarkCandidate, baselines: Mapping[str, BenchmarkCandidate], *, round_count: int
) -> dict[str, tuple[Timing, Timing]]:
    """Returns the median timings of `candidate` and of each baseline, by baseline name.

    Only one baseline is alive at a time, because 24 GB of memory hold no more than two LCAUnet processes.
    """
    timings = {}
    with start_candidate(candidate) as run_candidate_round:
        for name, baseline in baselines.items():
            with start_candidate(baseline) as run_baseline_round:
                rounds = [(run_candidate_round(), run_baseline_round()) for _ in range(round_count)]
            candidate_timings, baseline_timings = zip(*rounds, strict=True)
            timings[name] = _compute_median(candidate_timings), _compute_median(baseline_timings)
    return timings


def _compute_median(timings: Sequence[Timing]) -> Timing:
    return Timing(statistics.median(timing.seconds for timing in timings), timings[-1].peak_bytes)


@contextlib.contextmanager
def start_candidate(candidate: BenchmarkCandidate) -> Iterator[Callable[[], Timing]]:
    """Warms up `candidate` in a new process, and yields a function that times one round of it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(_initialize_workload, candidate).result()
        yield lambda: executor.submit(_run_round).result()


def _initialize_workload(candidate: BenchmarkCandidate) -> None:
    global _workload
    from mcan_jax.runtime import allocator, settings

    allocator.retain_freed_memory()
    if candidate.factory.startswith("jax_candidates:"):
        settings.configure()
        logging.disable(logging.WARNING)
    _workload = pkgutil.resolve_name(f"benchmarks.{candidate.factory}")(**candidate.kwargs)
    _workload()
    _run_round()


def _run_round() -> Timing:
    """Repeats the workload for `ROUND_SECONDS`, because the first call after an idle period is slower."""
    durations = []
    deadline = time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline:
        _workload()
        durations.append(time.perf_counter() - start)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timing(statistics.median(durations), peak_bytes)
