"""Checks a GPU offline within ten minutes: the operations, resuming, two short trainings, and speed."""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import REPOSITORY_ROOT
from benchmarks.sections import SMOKE_TEST_WORKLOADS

OPERATION_TESTS = ("tests/ops/test_channels_first.py", "tests/ops/test_channels_last.py")
REQUIRE_GPU_SCRIPT = "import jax; raise SystemExit(jax.default_backend() == 'cpu')"


class CommandGroup(NamedTuple):
    deadline_fraction: float  # The fraction of the total time limit by which the group must end.
    arguments_by_stage: dict[str, list[str]]  # Python arguments, which run concurrently.


def build_command_groups(temp_directory: Path, *, is_smoke_test: bool) -> list[CommandGroup]:
    """Returns the groups in execution order. Each timing is in a group of its own."""
    lcaunet_overrides: dict[str, Any] = {"pretrained.swin": ""}
    agreement_flags, benchmark_flags = [], ["--turns=2"]
    lcaunet_modes, mcan_modes = ["eager", "tuned"], ["eager", "tuned", "compiled"]
    if is_smoke_test:
        fields = SMOKE_TEST_WORKLOADS["lcaunet"].model_fields
        lcaunet_overrides |= {"train.epochs": 1, **{f"model.{name}": value for name, value in fields.items()}}
        agreement_flags, benchmark_flags = ["--size=64"], ["--turns=1", "--rehearse"]
        lcaunet_modes = mcan_modes = ["eager"]  # On a CPU, torch.compile alone takes minutes.

    def build_benchmark_arguments(section: str, modes: list[str]) -> list[str]:
        cache_flag = f"--cache={temp_directory / 'cache'}"
        return ["-m", "benchmarks", section, cache_flag, *benchmark_flags, "--modes", *modes]

    checks = {
        "operations": ["-m", "pytest", "-q", *OPERATION_TESTS],
        "implementations": ["-m", "benchmarks.agreement", "implementations", *agreement_flags],
        "train_and_resume_mcan": ["-m", "benchmarks.agreement", "resuming", *agreement_flags],
        "train_lcaunet": [
            *("main.py", "--config=lcaunet:synthetic_small", f"--workdir={temp_directory / 'lcaunet'}"),
            *(f"--config.{name}={value}" for name, value in lcaunet_overrides.items()),
        ],
        # Compilation takes longer than timing, so these warm the cache concurrently. Their times are ignored.
        "compile_lcaunet_step": build_benchmark_arguments("lcaunet-step", ["eager"]),
        "compile_mcan_step": build_benchmark_arguments("mcan-step", mcan_modes[-1:]),
    }
    timings = {
        "time_mcan_epoch": build_benchmark_arguments("mcan-epoch", ["eager"]),
        "time_lcaunet_step": build_benchmark_arguments("lcaunet-step", lcaunet_modes),
        "time_mcan_step": build_benchmark_arguments("mcan-step", mcan_modes),
    }
    return [
        CommandGroup(0.7, checks),
        *(CommandGroup(1.0, {name: command}) for name, command in timings.items()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("output", type=Path, help="the directory for the stage logs and summary.json")
    parser.add_argument("--minutes", type=float, help="the time limit (default: 9.5, or 20 with --rehearse)")
    parser.add_argument(
        "--rehearse", action="store_true", help="a smoke test at tiny sizes, which needs no GPU"
    )
    options = parser.parse_args()
    start, minutes = time.monotonic(), options.minutes or (20 if options.rehearse else 9.5)
    os.environ.update(HF_HUB_OFFLINE="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if not subprocess.call([sys.executable, "-c", REQUIRE_GPU_SCRIPT]):
        os.environ["MCAN_TEST_ON_ACCELERATOR"] = "1"
    elif not options.rehearse:
        sys.exit('JAX found no GPU. Install GPU support with pip install ".[cuda]", or pass --rehearse.')

    options.output.mkdir(parents=True, exist_ok=True)
    statuses: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as temp_directory, ThreadPoolExecutor() as pool:
        os.environ.update(
            TFDS_DATA_DIR=f"{temp_directory}/tfds", JAX_COMPILATION_CACHE_DIR=f"{temp_directory}/cache"
        )
        for group in build_command_groups(Path(temp_directory), is_smoke_test=options.rehearse):
            deadline = start + 60 * minutes * group.deadline_fraction
            futures = {
                name: pool.submit(run_stage, arguments, options.output / f"{name}.log", deadline)
                for name, arguments in group.arguments_by_stage.items()
            }
            statuses |= {name: future.result() for name, future in futures.items()}
            speedups = [row for log in sorted(options.output.glob("time_*.log")) for row in parse_speedups(log)]
            summary = {"rehearsal": options.rehearse, "stages": statuses, "speedups": speedups}
            (options.output / "summary.json").write_text(json.dumps(summary, indent=2))
    print(*(f"{name}: {status}" for name, status in statuses.items()), sep="\n")
    for row in speedups:
        print(f"{row['name']}: {row['ratio']} times as fast as eager PyTorch")
    if options.rehearse:
        print("This was a smoke test at tiny sizes, so the ratios do not predict GPU performance.")
    sys.exit(any(status != "passed" for status in statuses.values()))


def parse_speedups(log_path: Path) -> list[dict[str, Any]]:
    """Returns the timing rows of a benchmark table whose baseline is eager PyTorch."""
    rows = re.findall(r"^\| (.+) \| eager \| .+s \| ([\d.]+) \|$", log_path.read_text(), re.MULTILINE)
    return [{"name": name, "ratio": float(ratio)} for name, ratio in rows]


def run_stage(arguments: list[str], log_path: Path, deadline: float) -> str:
    """Runs Python with `arguments` until the monotonic `deadline`. Returns passed, failed or timed out."""
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=REPOSITORY_ROOT,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The process group includes its child processes.
        process.wait()
        return "timed out"


if __name__ == "__main__":
    main()
