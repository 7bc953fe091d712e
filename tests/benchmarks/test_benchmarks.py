"""Tests of the benchmark code. Timings are not tested, because they vary."""

import time

import numpy as np
import pytest
from PIL import Image

from benchmarks import gpu_check, perturbations
from benchmarks.__main__ import format_row
from benchmarks.harness import ResultRow


def test_format_row_shows_ratio_of_baseline_to_result():
    assert format_row(ResultRow("step", "eager", 0.05, 1.25)) == "| step | eager | 50 ms | 1,250 ms | 25.00 |"
    assert format_row(ResultRow("start", "script", 20, 1, "s")).endswith("| 20 s | 1 s | 0.050 |")
    assert format_row(ResultRow("latency", "", 0.02, None)) == "| latency |  | 20 ms |  |  |"


def test_gpu_check_parses_speedups_over_eager_mode(tmp_path):
    rows = [
        ResultRow("step", "eager", 1, 2),
        ResultRow("step", "tuned", 1, 2),
        ResultRow("memory", "eager", 1e9, 2e9, "GB"),
        ResultRow("epoch", "eager", 1, 3),
    ]
    (tmp_path / "log").write_text("\n".join(map(format_row, rows)))
    expected = [{"name": "step", "ratio": 2}, {"name": "epoch", "ratio": 3}]
    assert gpu_check.parse_speedups(tmp_path / "log") == expected


def test_gpu_check_logs_output_and_enforces_deadline(tmp_path):
    def run_script(script, timeout=60):
        return gpu_check.run_stage(["-c", script], tmp_path / "log", time.monotonic() + timeout)

    assert run_script("print('output')") == "passed" and (tmp_path / "log").read_text() == "output\n"
    assert run_script("raise SystemExit(1)") == "failed"
    assert run_script("import time; time.sleep(600)", timeout=0.1) == "timed out"


@pytest.mark.parametrize(
    ("name", "has_expected_color"),
    [
        ("Grey lesion, simulated", lambda red, green, blue: red == green == blue),
        ("Blue-black lesion, simulated", lambda red, green, blue: red < green < blue < 80),
        ("Red lesion, simulated", lambda red, green, blue: red > 2 * max(green, blue)),
    ],
)
def test_lesion_color_perturbation_changes_only_lesion(name, has_expected_color):
    skin_color, box = (220, 170, 150), (40, 40, 88, 88)
    image, mask = Image.new("RGB", (128, 128), skin_color), Image.new("L", (128, 128))
    image.paste((120, 75, 50), box)
    mask.paste(255, box)
    recolored, new_mask = perturbations.LESION_COLOR_PERTURBATIONS[name](image, mask, np.random.default_rng(0))
    assert has_expected_color(*recolored.getpixel((64, 64)))
    assert recolored.getpixel((30, 64)) == skin_color and new_mask == mask
