"""Prediction on large images, in a process with a memory limit."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lesion_io.images import synthetic_images

pytestmark = pytest.mark.slow

SCRIPT = """
import pathlib, resource, sys
import mcan_jax
from mcan_jax.runtime import settings
from mcan_jax.prediction_store.bulk_prediction import predict_all

settings.configure()
model, output = mcan_jax.load(), pathlib.Path("predictions")
predict_all(model, [pathlib.Path("small.png")], output, save="overlays,crops,coco").check()
used_bytes = 1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmData:")[1].split()[0])
resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + 10**9,) * 2)
for name in sys.argv[1:]:
    predict_all(model, [pathlib.Path(name)], output, save="overlays,crops,coco").check()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_50_megapixels_take_under_a_gigabyte_and_200_are_rejected(tmp_path):
    image = synthetic_images.generate_sample(np.random.default_rng(1))[0]
    image.save(tmp_path / "small.png")
    large_image = image.resize((8660, 5774), Image.Resampling.NEAREST)
    large_image.save(tmp_path / "a.jpg")
    large_image.convert("RGBA").save(tmp_path / "b.png", compress_level=1)
    Image.new("1", (20_000, 10_000)).save(tmp_path / "c.png")
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, "a.jpg", "b.png", "c.png"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "c.png cannot be read: it is over the limit of 150 megapixels" in process.stderr
    for stem in "ab":
        mask = Image.open(tmp_path / f"predictions/{stem}_segmentation.png")
        assert mask.size == large_image.size and mask.getbbox()
