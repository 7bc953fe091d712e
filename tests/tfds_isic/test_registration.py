"""Importing the package does not import TFDS, yet TFDS finds the builders in either import order."""

import subprocess
import sys

import pytest

SLOW_MODULES = {"tensorflow_datasets", "requests", "scipy", "tqdm", "filelock", "pydicom", "pillow_heif"}


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_package_import_loads_no_slow_modules():
    assert not SLOW_MODULES & set(
        run_script("import sys, tfds_isic, lesion_io.images.decoding; print(*sys.modules)").split()
    )


@pytest.mark.parametrize(
    "imports",
    [
        "import tfds_isic, tensorflow_datasets as tfds",
        "import tensorflow_datasets as tfds, tfds_isic",
        "from tfds_isic import Isic2017; import tfds_isic, tensorflow_datasets as tfds",
    ],
)
def test_tfds_finds_the_builders_by_name(imports):
    assert run_script(f"{imports}; print(type(tfds.builder('isic2017')) is tfds_isic.Isic2017)") == "True\n"
