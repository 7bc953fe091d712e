"""Runs commands as subprocesses, and measures their wall time and memory."""

import csv
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[1]
TRAIN_SCRIPT = """
import sys, mcan_jax
mcan_jax.train(mcan_jax.get_config({name!r}, {overrides!r}), sys.argv[1].removeprefix("--workdir="))
"""


class CommandResult(NamedTuple):
    seconds: float
    timed_lines: list[tuple[float, str]]  # Each output line, with the seconds since the start.
    private_bytes: int  # Peak anonymous RSS. Both memory figures are 0 outside Linux.
    peak_bytes: int  # Peak total RSS.

    def get_seconds_until(self, text: str) -> float:
        """Returns the time of the first output line that contains `text`."""
        return next(seconds for seconds, line in self.timed_lines if text in line)


class TrainingTiming(NamedTuple):
    first_step_seconds: float  # From the start of the command.
    step_seconds: float  # The mean of the other steps, including loading and augmentation.
    private_bytes: int
    peak_bytes: int


def run_python(arguments: Sequence[Any], **environment: str) -> CommandResult:
    """Runs Python with `arguments` in the repository root, with extra `environment` variables."""
    start, memory_samples = time.perf_counter(), [(0, 0)]
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY_ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    threading.Thread(target=_poll_memory, args=(process, memory_samples), daemon=True).start()
    timed_lines = [(time.perf_counter() - start, line) for line in process.stdout]
    if process.wait():
        raise RuntimeError(f"{arguments} failed:\n{''.join(line for _, line in timed_lines)}")
    return CommandResult(time.perf_counter() - start, timed_lines, *map(max, zip(*memory_samples, strict=True)))


def read_memory_usage(pid: int) -> tuple[int, int]:
    """Returns the current anonymous RSS and the peak RSS of the process `pid`, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    private_bytes, peak_bytes = (1024 * int(status.split(key)[1].split()[0]) for key in ("RssAnon:", "VmHWM:"))
    return private_bytes, peak_bytes


def _poll_memory(process: subprocess.Popen, samples: list[tuple[int, int]]) -> None:
    while process.poll() is None:
        try:
            samples.append(read_memory_usage(process.pid))
        except OSError, IndexError:
            return
        time.sleep(0.1)


def build_cli_arguments(recipe: str, source: Path, overrides: Mapping[str, Any]) -> list[str]:
    """Returns the Python arguments that train `recipe` on the directory `source` through main.py."""
    flags = (f"--config.{name}={value}" for name, value in {"data.source": source, **overrides}.items())
    return ["main.py", f"--config={recipe}:folder", *flags]


def build_api_arguments(recipe: str, source: Path, overrides: Mapping[str, Any]) -> list[str]:
    """Returns the Python arguments that train like `build_cli_arguments`, but through `mcan_jax.train`."""
    overrides = {"data.source": str(source), **overrides}
    return ["-c", TRAIN_SCRIPT.format(name=f"{recipe}:folder", overrides=overrides)]


def time_training(
    arguments: Sequence[str], workdir: Path, *, step_count: int, **environment: str
) -> TrainingTiming:
    """Runs a training command that has `step_count` steps in total."""
    result = run_python([*arguments, f"--workdir={workdir}"], **environment)
    first_step_end = result.get_seconds_until("first step is done")
    first_step_duration = first_step_end - result.get_seconds_until("first step compiles")
    epochs = csv.DictReader((workdir / "history.csv").read_text().splitlines())
    step_seconds = (sum(float(epoch["seconds"]) for epoch in epochs) - first_step_duration) / (step_count - 1)
    return TrainingTiming(first_step_end, step_seconds, result.private_bytes, result.peak_bytes)
