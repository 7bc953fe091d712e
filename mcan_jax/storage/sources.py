"""Resolves the model that `--model`, `train.init_from` or `load` names."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from lesion_io.errors import UserError
from mcan_jax.bundled import BUNDLED_MODELS
from mcan_jax.config.fields import get_model_references
from mcan_jax.runtime import installation
from mcan_jax.storage import hub
from mcan_jax.storage.model_file import TrainedModel, read_model_file
from mcan_jax.storage.trust import TrustPolicy

if TYPE_CHECKING:
    from mcan_jax.storage.run import Run

# A bundled model's name, a model file, hf://OWNER/NAME[@REVISION], or a run or its directory, which resolves to
# its best checkpoint.
ModelSource = str | os.PathLike[str]


def open_model(source: ModelSource, trust: TrustPolicy | None = None) -> TrainedModel:
    """Reads a model, and checks that its code is trusted and unchanged since training."""
    model, trust = read_model(source), trust or TrustPolicy()
    if run := find_run(source):
        trust = trust._replace(trusted_references=[*trust.trusted_references, *run.trusted_code])
    if references := get_model_references(model.config):
        installation.require_full_install(f"The user-defined model in {source}")
    trust.check_trusted(references, source=source)
    trust.check_unchanged(model.code, source=source)
    return model


def read_model(source: ModelSource) -> TrainedModel:
    """Reads a model without importing any code that it references."""
    if hub.is_hub_source(source):
        return read_model_file(hub.download_model_file(str(source)))
    if run := find_run(source):
        return run.load_best_model()
    bundled_path = BUNDLED_MODELS.get(source) if isinstance(source, str) else None
    path = bundled_path or Path(source).expanduser()
    if not path.is_file():
        raise UserError(
            f"There is no model at {path}. Name a run directory, a .safetensors file, hf://OWNER/NAME, "
            f"{' or '.join(BUNDLED_MODELS)}."
        )
    return read_model_file(path)


def find_run(source: ModelSource) -> Run | None:
    """Returns the run that `source` names, or None if it is a file, a bundled model or a hub name."""
    path = Path(source).expanduser()
    if isinstance(source, str | Path) and (source in BUNDLED_MODELS or not path.is_dir()):
        return None
    installation.require_full_install(f"Opening the directory {source} as a run, instead of a model file,")
    from mcan_jax.storage.run import Run  # It imports JAX, which reading a model file does not need.

    if isinstance(source, Run):
        return source
    return Run(path) if path.is_dir() else None
