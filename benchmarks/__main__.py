"""Times this package against baselines, and prints a Markdown table. docs/speed.md describes the method."""

import argparse
import contextlib
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks import commands
from benchmarks.harness import BenchmarkOptions, ResultRow
from benchmarks.sections import SECTIONS
from lesion_io.parallel import CPU_COUNT

TORCH_MODES = ("eager", "tuned", "compiled")
UNIT_SIZES = {"ms": 1e-3, "s": 1, "GB": 1e9}
TABLE_HEADER = "| Case | Baseline | Result | Baseline result | Ratio |\n|---|---|---|---|---|"
DESCRIBE_DEVICES_SCRIPT = """
import jax, torch
torch_device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
print(f"JAX on {jax.devices()[0].device_kind}, PyTorch on {torch_device}")
"""
BUSY_LOOP_SCRIPT = """
import os
parent_pid = os.getppid()
while os.getppid() == parent_pid:
    sum(range(1_000_000))
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
    add("--modes", nargs="+", choices=TORCH_MODES, default=TORCH_MODES, help="PyTorch modes (default: all)")
    add("--turns", type=int, default=3, help="the number of rounds per candidate (default: 3)")
    add("--isic", type=Path, help="a directory of original ISIC images and masks (default: synthetic images)")
    add(
        "--photos",
        type=int,
        default=200,
        help="the image count of the prediction sections; batch takes 100 times as many (default: 200)",
    )
    add("--busy", action="store_true", help="load one core with a background process")
    add("--cache", type=Path, help="a persistent compilation cache directory (default: an empty one)")
    add("--rehearse", action="store_true", help="a smoke test at tiny sizes, whose timings are meaningless")
    arguments = parser.parse_args()
    if unknown_sections := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(unknown_sections)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The candidates use the same GPU.
    devices = commands.run_python(["-c", DESCRIBE_DEVICES_SCRIPT]).timed_lines[-1][1].strip()
    print(describe_machine(devices), TABLE_HEADER, sep="\n")
    for name in arguments.sections or SECTIONS:
        background_load = run_background_load() if arguments.busy else contextlib.nullcontext()
        with tempfile.TemporaryDirectory() as temp_directory, background_load:
            cache_directory = str(arguments.cache or Path(temp_directory, "cache"))
            os.environ.update(TFDS_DATA_DIR=f"{temp_directory}/tfds", JAX_COMPILATION_CACHE_DIR=cache_directory)
            options = BenchmarkOptions(
                temp_directory=Path(temp_directory),
                round_count=arguments.turns,
                torch_modes=tuple(arguments.modes),
                isic_directory=arguments.isic,
                image_count=arguments.photos,
                has_gpu=not devices.startswith("JAX on cpu"),
                has_warm_cache=bool(arguments.cache),
                is_smoke_test=arguments.rehearse,
            )
            for row in SECTIONS[name](options):
                print(format_row(row), flush=True)


@contextlib.contextmanager
def run_background_load() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", BUSY_LOOP_SCRIPT]) as process:
        try:
            yield
        finally:
            process.kill()


def describe_machine(devices: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    cpu_names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "torch", "pillow"))
    cpu_name = cpu_names[0] if cpu_names else platform.machine()
    return f"{CPU_COUNT} × {cpu_name}; {devices}; Python {platform.python_version()}, {versions}\n"


def format_row(row: ResultRow) -> str:
    """Formats `row` as a line of the table. The ratio is the baseline's value divided by this package's."""

    def format_value(value: float) -> str:
        value /= UNIT_SIZES[row.unit]
        return f"{value:,.0f} {row.unit}" if value >= 100 else f"{value:.3g} {row.unit}"

    baseline_cells = ("", "")
    if row.baseline_value is not None:
        ratio = row.baseline_value / row.value
        baseline_cells = (format_value(row.baseline_value), f"{ratio:.2f}" if ratio >= 0.2 else f"{ratio:.3f}")
    return f"| {' | '.join((row.name, row.baseline_name, format_value(row.value), *baseline_cells))} |"


if __name__ == "__main__":
    main()
