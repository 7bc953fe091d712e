"""Starts, monitors and stops the subprocess that fine-tunes a model on the reviewed masks."""

import contextlib
import datetime
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import filelock

from lesion_io import tables
from lesion_io.errors import UserError
from lesion_io.filesystem import read_optional_bytes
from mcan_jax.prediction_store.output_kinds import STATE_DIRECTORY
from mcan_jax.prediction_store.record import ACCEPTED, CORRECTED, Record
from mcan_jax.runtime.installation import require_full_install
from mcan_jax.server.review.fine_tuning_results import MODEL_DIRECTORY
from mcan_jax.server.review.image_repository import ImageRepository
from mcan_jax.server.review.settings import ModelSpec
from mcan_jax.storage import history
from mcan_jax.storage.migrations.fine_tuning import migrate_fine_tuning_state

MIN_IMAGE_COUNT = 10  # Leaves one validation image and two test images.
EXIT_TIMEOUT_SECONDS = 30
# As in the CLI, settings.configure() must run before JAX is imported.
SUBPROCESS_CODE = """
from mcan_jax.runtime import settings
settings.configure()
from mcan_jax.server.review.fine_tuning_process import main
main()
"""
STATE_FILE, LOG_FILE, LOCK_FILE, SCRATCH_DIRECTORY = "state.json", "log.txt", "lock", "scratch"


class FineTuningManager:
    """Runs one fine-tuning job at a time per prediction directory. Its result outlives the job's files."""

    def __init__(self, repository: ImageRepository) -> None:
        self._repository, self._output_directory = repository, repository.directory.path.absolute()
        self._job_directory = self._output_directory / STATE_DIRECTORY / "fine-tuning"
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        migrate_fine_tuning_state(self._output_directory)

    def read_state(self) -> dict[str, Any]:
        """Returns the job's state, whose `stage` is none, preparing, training, scoring, done or failed."""
        was_running = self._is_running()  # Read first, so that a job that finishes in between is not "failed".
        state = json.loads(read_optional_bytes(self._job_directory / STATE_FILE) or '{"stage": "none"}')
        # The second check covers a job that has started since the first.
        if state["stage"] not in ("none", "done", "failed") and not was_running and not self._is_running():
            log_path = self._job_directory / LOG_FILE
            return {"stage": "failed", "error": f"It stopped before its end. {log_path} may say why."}
        if state["stage"] == "training":
            rows = history.read_history(self._job_directory / SCRATCH_DIRECTORY / "run")
            state["epoch"] = rows[-1]["epoch"] if rows else 0
        return state

    def start(self, model_spec: ModelSpec) -> None:
        """Starts to fine-tune `model_spec` on a snapshot of the reviewed masks."""
        require_full_install("Fine-tuning")
        with self._lock:
            if self._process and self.read_state()["stage"] in ("done", "failed"):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(EXIT_TIMEOUT_SECONDS)  # It writes its last stage before it exits.
            if self._is_running():
                raise UserError("The model is being fine-tuned already.")
            # The ids deduplicate the images, and keep their split independent of names and statuses.
            visible_records = self._repository.list_records()
            records = {record.image_checksum[:16]: record for record in visible_records if record.is_reviewed}
            if len(records) < MIN_IMAGE_COUNT:
                raise UserError(f"Review at least {MIN_IMAGE_COUNT} different images first.")
            shutil.rmtree(self._job_directory, ignore_errors=True)
            scratch_directory = self._job_directory / SCRATCH_DIRECTORY
            self._write_snapshot(records, scratch_directory / "reviewed")
            model_filename = f"{datetime.datetime.now():%Y-%m-%d-%H%M%S}.safetensors"
            job = {
                "model_spec": model_spec,
                "statuses": {
                    image_id: CORRECTED if record.is_corrected else ACCEPTED
                    for image_id, record in records.items()
                },
                "job_directory": str(self._job_directory),
                "model_file": str(self._output_directory / MODEL_DIRECTORY / model_filename),
            }
            with (self._job_directory / LOG_FILE).open("wb") as log_file:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", SUBPROCESS_CODE],
                    stdin=subprocess.PIPE,
                    stdout=log_file,
                    stderr=log_file,
                    env=os.environ | {"TFDS_DATA_DIR": str(scratch_directory / "prepared")},
                    start_new_session=True,  # Only the server receives Ctrl-C, and then stops the job.
                )
            tables.write_json(self._job_directory / STATE_FILE, {"stage": "preparing"})
            # The subprocess exits when this pipe closes, so it cannot outlive the server.
            assert self._process.stdin
            self._process.stdin.write(f"{json.dumps(job)}\n".encode())
            self._process.stdin.flush()

    def stop(self) -> None:
        """Kills a running job, and deletes its files."""
        with self._lock:
            if self._process and self._process.poll() is None:
                self._process.kill()
                self._process.communicate()
                shutil.rmtree(self._job_directory, ignore_errors=True)

    def _is_running(self) -> bool:
        if self._process and self._process.poll() is None:
            return True
        if not (lock_path := self._job_directory / LOCK_FILE).exists():
            return False
        try:  # Another review of the same directory may own the job.
            with filelock.FileLock(lock_path).acquire(timeout=0.05, poll_interval=0.01):
                return False
        except filelock.Timeout:
            return True

    def _write_snapshot(self, records: dict[str, Record], directory: Path) -> None:
        """Copies the masks, so that edits during the job affect neither training nor the two evaluations."""
        for subdirectory in ("images", "masks"):
            (directory / subdirectory).mkdir(parents=True)
        for image_id, record in records.items():
            image_path = self._repository.open_image(record).path
            assert image_path
            # The format is detected from the content, so any image suffix works.
            (directory / "images" / f"{image_id}.jpg").symlink_to(image_path.resolve())
            shutil.copyfile(self._output_directory / record.mask, directory / "masks" / f"{image_id}.png")
