"""Predicts a review's images in the background, while the page is in use."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from lesion_io.errors import DataError, UserError
from mcan_jax.inference.predictor import Predictor
from mcan_jax.prediction_store.input_listing import PredictionJob
from mcan_jax.prediction_store.record import PREDICTED, Record
from mcan_jax.server.review.image_repository import ImageRepository
from mcan_jax.server.uploads import Upload

log = logging.getLogger(__name__)


class PredictionWorker:
    """Runs prediction tasks in order on one background thread.

    Attributes:
        predictor: The active model.
        errors: A message for each file that was skipped.
    """

    def __init__(self, repository: ImageRepository, predictor: Predictor) -> None:
        self.predictor = predictor
        self.errors: list[str] = []
        self._repository, self._directory = repository, repository.directory
        self._executor = ThreadPoolExecutor(1)
        self._futures: list[Future[None]] = []
        self._pending_jobs: set[PredictionJob] = set()
        self._redo_future: Future[None] | None = None
        self._stop_event = threading.Event()
        self._interrupt_event = threading.Event()  # Ends a call of predict_images early.
        self._upload_mm_per_pixel: float | None = None

    @property
    def pending_count(self) -> int:
        return len(self._pending_jobs)

    @property
    def is_busy(self) -> bool:
        return not all(future.done() for future in self._futures)

    @property
    def is_redoing(self) -> bool:
        return bool(self._redo_future and not self._redo_future.done())

    def start(self, *, redo: bool, mm_per_pixel: float | None, on_redone: Callable[[], None]) -> None:
        """Starts to predict the images that have no mask.

        Args:
            redo: Whether to also replace other models' unreviewed masks.
            mm_per_pixel: The scale of the inputs. Without any, this session's uploads are the inputs.
            on_redone: Called once `redo` is complete, so not after a stop or a failure.
        """

        def predict_all_images() -> None:
            self._predict_jobs(self._repository.input_jobs, redo=redo, mm_per_pixel=mm_per_pixel)
            self._predict_jobs(self._repository.upload_jobs, redo=redo)
            if not self._stop_event.is_set():
                self._report_errors(self._directory.refresh())  # After prediction has relinked moved images.

        self._upload_mm_per_pixel = None if self._repository.has_inputs else mm_per_pixel
        self._submit_task(predict_all_images)
        if redo:
            self._submit_redo(on_redone)

    def set_predictor(self, predictor: Predictor, *, on_redone: Callable[[], None]) -> None:
        """Activates `predictor`, also for the running task, and starts to replace the unreviewed masks."""
        self.predictor = predictor
        self._interrupt_event.set()
        self._submit_redo(on_redone)

    def list_outdated_jobs(self) -> list[PredictionJob]:
        """Returns a job for each unreviewed mask that is not from the active model."""
        checksum = self.predictor.ensemble.checksum
        return [
            PredictionJob(path, record.name)
            for record in self._repository.list_records()
            if record.status == PREDICTED and record.model_checksum != checksum
            if (path := self._directory.get_image_path(record))
        ]

    def add_upload(self, upload: Upload) -> Record:
        """Predicts and stores `upload` on the calling thread. An unreadable image is not stored."""
        # Unlike predict's, the scale of predict_many yields to a DICOM file's own.
        (prediction,) = self.predictor.predict_many([upload.content], mm_per_pixel=self._upload_mm_per_pixel)
        job = self._repository.store_upload(upload)
        record = self._directory.add_prediction(prediction, path=job.path, name=job.name, redo=False)
        self._repository.register_input(record)
        return record

    def stop(self) -> None:
        self._stop_event.set()
        self._interrupt_event.set()
        self._executor.shutdown(cancel_futures=True)

    def _submit_task(self, task: Callable[[], None]) -> Future[None]:
        def run_task() -> None:
            try:
                task()
            except (UserError, DataError, OSError) as error:
                self._report_errors([str(error)])
            except Exception as error:  # Nobody reads the future's result.
                log.exception("Prediction failed.")
                self._report_errors([f"Outlining has stopped, with {error!r}. Start the review again."])
            finally:
                self._pending_jobs.clear()

        self._futures.append(future := self._executor.submit(run_task))
        return future

    def _submit_redo(self, on_redone: Callable[[], None]) -> None:
        def redo_unreviewed() -> None:
            self._predict_jobs(self.list_outdated_jobs(), redo=True)
            if not self._stop_event.is_set():
                on_redone()

        self._redo_future = self._submit_task(redo_unreviewed)

    def _predict_jobs(
        self, jobs: Sequence[PredictionJob], *, redo: bool, mm_per_pixel: float | None = None
    ) -> None:
        def on_done(job: PredictionJob, record: Record | None) -> None:
            if record:
                self._repository.register_input(record)
            self._pending_jobs.discard(job)

        interrupt = self._interrupt_event
        while jobs:
            interrupt.clear()
            if self._stop_event.is_set():
                return
            self._pending_jobs.update(jobs)
            result = self._directory.predict_images(
                self.predictor, jobs, mm_per_pixel=mm_per_pixel, redo=redo, on_done=on_done, stop=interrupt
            )
            self._report_errors(result.problems)
            jobs = [job for job in jobs if job not in result.records] if interrupt.is_set() else []

    def _report_errors(self, messages: Iterable[str]) -> None:
        reported = set(self.errors)
        for message in dict.fromkeys(messages):
            if message not in reported:
                log.warning("%s", message)
                self.errors.append(message)
