"""The models that a review offers, and which of them is active."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from lesion_io.errors import UserError
from mcan_jax.bundled import BUNDLED_MODELS, DEFAULT_MODEL
from mcan_jax.config.overrides import Overrides
from mcan_jax.server.review.fine_tuning_results import list_model_files
from mcan_jax.server.review.prediction_worker import PredictionWorker
from mcan_jax.server.review.settings import ModelSpec, ReviewSettings, read_settings, write_settings
from mcan_jax.storage.hub import is_hub_source

COMMAND_MODEL_ID = "command"  # The model of --model and --config.predict, unless it has another id.
log = logging.getLogger(__name__)


class ModelSelector:
    """Resolves the initial model from the flags and the stored choice, and stores each new choice.

    The flags have precedence, unless they are unchanged since the stored choice was made: a restart with
    the same command must not revert it.

    Attributes:
        active_spec: The model that predicts, and from which fine-tuning starts.
    """

    def __init__(
        self, output_directory: Path, model: str | None, overrides: Overrides, *, trust_model_code: bool
    ) -> None:
        self._output_directory = output_directory.resolve()
        self._trust_model_code, self._lock = trust_model_code, threading.Lock()
        self._settings = read_settings(output_directory, trust_model_code=trust_model_code)
        self._command_spec = stored_command = self._settings.command_spec
        chosen_spec = self.list_specs().get(self._settings.model_id)
        if self._settings.model_id and not chosen_spec:
            log.warning("The model that was chosen on the page, %s, is missing.", self._settings.model_id)
        self.active_spec = chosen_spec or self._create_spec(DEFAULT_MODEL)
        self._has_flags = bool(model or overrides)
        self._needs_redo = self._has_flags or bool(chosen_spec and self._settings.is_redo_pending)

        source = _normalize_source(model) if model else None
        self._is_same_command = bool(
            self._has_flags
            and self._settings.supersedes_command
            and stored_command
            and stored_command.overrides == overrides
            and source in (None, stored_command.source)
        )
        if self._has_flags and not (chosen_spec and self._is_same_command):
            self._command_spec = ModelSpec(source or self.active_spec.source, overrides, trust_model_code)
            self.active_spec = self._command_spec

    def list_specs(self) -> dict[str, ModelSpec]:
        """Returns the models by id: the fine-tuned ones, newest first, the command's, and the bundled ones."""
        specs = {path.name: self._create_spec(str(path)) for path in list_model_files(self._output_directory)}
        bundled_specs = {name: self._create_spec(name) for name in BUNDLED_MODELS}
        spec = self._command_spec
        is_distinct = spec not in (specs | bundled_specs).values()
        if spec and is_distinct and (not _is_path(spec.source) or Path(spec.source).exists()):
            specs[COMMAND_MODEL_ID] = spec
        return specs | bundled_specs

    def start_worker(self, worker: PredictionWorker, mm_per_pixel: float | None) -> None:
        """Starts to predict, and resumes a redo that the previous review did not finish."""
        if self._settings.supersedes_command and not self._is_same_command:
            self._save_settings(self._settings._replace(supersedes_command=False))
        on_redone = self._create_redo_callback()
        worker.start(redo=self._needs_redo, mm_per_pixel=mm_per_pixel, on_redone=on_redone)

    def activate_model(self, model_id: str, worker: PredictionWorker) -> None:
        """Uses the model `model_id` for the unreviewed masks, for new images, and in later reviews."""
        with self._lock:
            if not (spec := self.list_specs().get(model_id)):
                raise UserError(f"The model {model_id} does not exist. Choose another.")
            predictor = spec.load_predictor()
            # Written before any mask changes, so that a restart at any point finishes the redo.
            self._save_settings(
                ReviewSettings(
                    model_id, self._command_spec, supersedes_command=self._has_flags, is_redo_pending=True
                )
            )
            self.active_spec = spec
            worker.set_predictor(predictor, on_redone=self._create_redo_callback())

    def _create_redo_callback(self) -> Callable[[], None]:
        settings = self._settings

        def clear_pending_redo() -> None:
            with self._lock:
                if self._settings is settings and settings.is_redo_pending:  # A later choice has its own redo.
                    self._save_settings(settings._replace(is_redo_pending=False))

        return clear_pending_redo

    def _save_settings(self, settings: ReviewSettings) -> None:
        write_settings(self._output_directory, settings)
        self._settings = settings

    def _create_spec(self, source: str) -> ModelSpec:
        return ModelSpec(source, {}, self._trust_model_code)


def _is_path(source: str) -> bool:
    return source not in BUNDLED_MODELS and not is_hub_source(source)


def _normalize_source(source: str) -> str:
    """Makes a path absolute, since a later review may have another working directory."""
    return str(Path(source).expanduser().resolve()) if _is_path(source) else source
