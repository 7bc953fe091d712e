"""The trained models in the package. docs/model-card.md describes them, and NOTICE credits their sources."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
BUNDLED_MODELS = {
    "bundled-large": PACKAGE_DIRECTORY / "mobile_unet_isic2017.safetensors",
    "bundled": PACKAGE_DIRECTORY / "mcan_isic2017.safetensors",
}
DEFAULT_MODEL = "bundled-large"

GRAPH_DIRECTORY = (
    PACKAGE_DIRECTORY / "graphs"
)  # ONNX graphs without weights, written by onnx/bundled_graphs.py.
