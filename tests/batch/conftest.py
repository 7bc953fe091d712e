import io
import os

import numpy as np
import pytest

import mcan_jax
from lesion_io.images import synthetic_images

# Otherwise a Ray call outside `connect_to_ray` starts an instance with the defaults, which use the network.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"


@pytest.fixture(scope="session")
def images():
    """Four JPEG files of synthetic lesions, as bytes."""
    contents = []
    for seed in range(4):
        image, _ = synthetic_images.generate_sample(np.random.default_rng(seed))
        image.resize((160, 120)).save(buffer := io.BytesIO(), "JPEG")
        contents.append(buffer.getvalue())
    return contents


@pytest.fixture(scope="session")
def expected_masks(images):
    return [prediction.encode_mask() for prediction in mcan_jax.load().predict_many(images)]


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    """The `datasets` module, offline and with a temporary cache."""
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return module
