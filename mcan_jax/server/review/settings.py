"""The model that was chosen on the page, which is stored for later reviews of the same directory."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import mcan_jax
from lesion_io import tables
from lesion_io.errors import UserError
from lesion_io.filesystem import read_optional_bytes
from mcan_jax.config.overrides import Overrides
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store.output_kinds import STATE_DIRECTORY

SETTINGS_FILE = f"{STATE_DIRECTORY}/review.json"


class ModelSpec(NamedTuple):
    """The arguments of `mcan_jax.load`, in a form that serializes to JSON for a subprocess."""

    source: str
    overrides: Overrides
    trust_model_code: bool = False

    def load_predictor(self) -> Predictor:
        return mcan_jax.load(self.source, overrides=self.overrides, trust_model_code=self.trust_model_code)


class ReviewSettings(NamedTuple):
    model_id: str = ""  # A key of `ModelSelector.list_specs`. Empty if no model was chosen.
    command_spec: ModelSpec | None = None  # From the last --model and --config.predict flags before the choice.
    supersedes_command: bool = False  # True while every review since the choice has had those flags.
    is_redo_pending: bool = False  # True until the chosen model has replaced all unreviewed masks.


def read_settings(output_directory: Path, *, trust_model_code: bool) -> ReviewSettings:
    """Returns the stored settings. `trust_model_code` is never stored, so a directory cannot grant it."""
    path = output_directory / SETTINGS_FILE
    try:
        fields = json.loads(read_optional_bytes(path) or "{}")
        command = fields.get("command")
        return ReviewSettings(
            str(fields.get("model") or ""),
            ModelSpec(str(command["source"]), dict(command["overrides"]), trust_model_code)
            if command
            else None,
            bool(fields.get("supersedes_command")),
            bool(fields.get("is_redo_pending")),
        )
    except ValueError, TypeError, AttributeError, KeyError:
        raise UserError(f"{path} is corrupt. Delete it: it only names the chosen model.") from None


def write_settings(output_directory: Path, settings: ReviewSettings) -> None:
    fields: dict[str, Any] = {
        "model": settings.model_id,
        "supersedes_command": settings.supersedes_command,
        "is_redo_pending": settings.is_redo_pending,
    }
    if spec := settings.command_spec:
        fields["command"] = {"source": spec.source, "overrides": spec.overrides}
    path = output_directory / SETTINGS_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    tables.write_json(path, fields)
