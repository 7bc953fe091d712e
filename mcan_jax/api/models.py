"""`load` and `export`: open trained models for prediction, and write them as single files."""

from pathlib import Path

from lesion_io import filesystem, progress
from lesion_io.errors import UserError
from mcan_jax import bundled
from mcan_jax.api.prediction import SavablePredictor
from mcan_jax.config.overrides import Overrides
from mcan_jax.exporting.model_card import MODEL_CARD_FILENAME, format_model_card
from mcan_jax.onnx import graph_cache
from mcan_jax.runtime import installation
from mcan_jax.storage import model_file
from mcan_jax.storage.sources import ModelSource, open_model, read_model
from mcan_jax.storage.trust import TrustPolicy


@progress.log_to_stderr()
def load(
    *models: ModelSource, overrides: Overrides | None = None, trust_model_code: bool = False
) -> SavablePredictor:
    """Returns a predictor, which segments images.

    Args:
        *models: Each is a bundled model's name, a model file, "hf://OWNER/NAME[@REVISION]", a run or its
            directory. Several form an ensemble, and none selects the default model.
        overrides: `predict` fields, such as {"predict.level": 1} for tighter masks.
        trust_model_code: Whether to import, and so execute, the model code that a stored model references.

    Raises:
        UserError: If a model is missing or corrupt, or references untrusted code.

    Example:
        >>> result = mcan_jax.load().predict("lesion.jpg")
        >>> result.mask.dtype
        dtype('bool')
    """
    trust = TrustPolicy(trust_all=trust_model_code)
    return SavablePredictor(
        [
            open_model(model, trust).with_overrides(overrides or {})
            for model in models or [bundled.DEFAULT_MODEL]
        ]
    )


@progress.log_to_stderr()
def export(
    model: ModelSource,
    path: str | Path,
    *,
    data_title: str | None = None,
    half: bool = False,
    model_card: bool = False,
    overrides: Overrides | None = None,
    trust_model_code: bool = False,
) -> Path:
    """Writes a model as one file, which contains no path or file name.

    Args:
        model: As for `load`.
        path: A new file: `.safetensors` for this package, or `.onnx` for ONNX Runtime.
        data_title: The title of the training data to store in the file.
        half: Whether a safetensors file stores its kernels as float16, at half the size.
        model_card: Whether to also write README.md beside the file, for the Hugging Face hub.
        overrides: `predict` fields to store in the file.
        trust_model_code: As for `load`. Only ONNX export imports a user's model code.

    Returns:
        The path.

    Raises:
        UserError: If the file or its model card exists, or ONNX Runtime and JAX give different outputs.

    Example:
        >>> mcan_jax.export("bundled", "model.onnx")
        PosixPath('model.onnx')
    """
    path = check_new_file_path(path, suffixes=(".safetensors", ".onnx"))
    is_onnx = path.suffix == ".onnx"
    if half and is_onnx:
        raise UserError("Only a .safetensors file can be stored at half precision.")
    if is_onnx:
        installation.require_full_install("ONNX export")
    card_path = path.with_name(MODEL_CARD_FILENAME)
    if model_card and card_path.exists():
        raise UserError(f"{card_path} already exists. Remove it, or export into another directory.")
    trained = open_model(model, TrustPolicy(trust_all=trust_model_code)) if is_onnx else read_model(model)
    trained = trained.with_overrides(overrides or {})
    if data_title:
        trained.training[-1]["data"]["title"] = data_title
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_onnx:
        from mcan_jax.exporting.onnx_file import export_onnx  # It imports JAX, which `load` must not.

        export_onnx(trained, path)
    else:
        model_file.write_model_file(graph_cache.attach_graphs(trained), path, half=half)
    if model_card:
        filesystem.write_atomic(card_path, format_model_card(trained, filename=path.name).encode())
    return path


def check_new_file_path(name: str | Path, *, suffixes: tuple[str, ...]) -> Path:
    """Returns `name` as a path. Raises UserError if it exists, or its suffix is not in `suffixes`."""
    path = Path(name).expanduser()
    if path.suffix not in suffixes:
        raise UserError(f"The output must end in {' or '.join(suffixes)}, but got {path}.")
    if path.exists():  # It may be the only copy of another model.
        raise UserError(f"{path} already exists. Remove it, or use another --output.")
    return path
