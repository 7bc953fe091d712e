"""The training loop: epochs of steps, each followed by validation and checkpoints."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from statistics import fmean
from typing import Any

import jax
import numpy as np
from clu import metrics, parameter_overview
from ml_collections import ConfigDict

from lesion_io import filesystem
from lesion_io.errors import UserError
from lesion_io.progress import track_progress
from mcan_jax.data import batches, duplicates
from mcan_jax.data.batches import EpochSampler, TrainingBatch
from mcan_jax.data.dataset import Dataset, Examples
from mcan_jax.evaluation.mask_sources import ModelMaskSource, create_mask_loss_fn
from mcan_jax.evaluation.scoring import ValidationMetrics, compute_validation_metrics
from mcan_jax.models.interface import Variables, get_variable_shapes
from mcan_jax.runtime import allocator, devices, processes
from mcan_jax.storage import history
from mcan_jax.storage.migrations.runs import migrate_latest_metadata
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.storage.run import Run
from mcan_jax.training import confidence_threshold, interrupts, metric_logging
from mcan_jax.training.state import TrainState, create_train_state
from mcan_jax.training.step import TrainStepFn, TrainStepSpec

POLL_INTERVAL_STEPS = 8  # With several processes, they agree on whether to save or stop at this interval.
MAX_THRESHOLD_TRAIN_IMAGES = 64  # Added to a val split that is too small to select the confidence threshold.
ReadBatchFn = Callable[[Sequence[int]], TrainingBatch]
log = logging.getLogger(__name__)


class Trainer:
    """Call `initialize_state` or `restore_checkpoint`, and then `train`. It never reads the test split.

    Args:
        run: Receives the checkpoints and the history.
        dataset: Has the train and val splits.
        spec: The model, the loss and the optimizer.
        sampler: The order of the train split.
        train_config: The `train` section.
        model_template: The model to validate, without variables.
        frozen_modules: The top-level modules that are not trained.
    """

    state: TrainState

    def __init__(
        self,
        run: Run,
        dataset: Dataset,
        *,
        spec: TrainStepSpec,
        sampler: EpochSampler,
        train_config: ConfigDict,
        model_template: TrainedModel,
        frozen_modules: Collection[str],
    ) -> None:
        self._run, self._dataset, self._spec, self._sampler = run, dataset, spec, sampler
        self._config, self._model_template, self._frozen_modules = train_config, model_template, frozen_modules
        self._validation_examples = dataset.get_split("val")
        self._validation_loss_fn = create_mask_loss_fn(spec.loss)
        self._history: list[history.HistoryRow] = []
        self._epoch_seconds = 0.0
        self._prior_records: list[dict[str, Any]] = []

    @property
    def finished_epochs(self) -> int:
        return self._history[-1]["epoch"] if self._history else 0

    def count_epochs_since_best(self) -> int:
        """Returns the number of epochs after the first with the highest val_iou."""
        best_row = max(self._history, key=lambda row: row["val_iou"], default={"epoch": 0})
        return self.finished_epochs - best_row["epoch"]

    def is_finished(self) -> bool:
        """Returns whether the last epoch is done, or early stopping applies."""
        is_stalled = 0 < self._config.early_stopping_patience <= self.count_epochs_since_best()
        return is_stalled or self.finished_epochs >= self._config.epochs

    def initialize_state(
        self, variables: Variables, prior_records: list[dict[str, Any]], *, validate: bool
    ) -> None:
        """Starts a new run from `variables`. `prior_records` holds the records of the runs behind them.

        With `validate`, they are scored as epoch 0, and stay the best checkpoint until an epoch beats them.
        """
        self.state = devices.put_on_devices(self._create_state(variables), devices.REPLICATED)
        self._prior_records = prior_records
        if processes.is_main_process():
            self._run.remove_targets()
            overview = parameter_overview.get_parameter_overview(variables["params"], include_stats=False)
            filesystem.write_text_atomic(self._run.folder / "parameters.txt", overview + "\n")
        processes.sync_processes()
        log.info("The learning rate %s.", self._spec.optimizer.describe_schedule())
        if validate:
            self._finish_epoch(0)
        name, count = (
            self._model_template.config.model.name,
            parameter_overview.count_parameters(variables["params"]),
        )
        log.info("%s has %s parameters. The first step compiles it.", name, f"{count:,}")

    def restore_checkpoint(self) -> None:
        """Restores the latest checkpoint, and rewrites history.csv and the best checkpoint if they lag it."""
        variables = get_variable_shapes(self._spec.model, image_size=self._dataset.image_size)
        state, metadata = self._run.latest_checkpoint.restore(
            target=jax.eval_shape(self._create_state, variables)
        )
        self.state = devices.put_on_devices(state, devices.REPLICATED)
        metadata = migrate_latest_metadata(metadata)
        self._history, self._epoch_seconds = metadata["history"], metadata["epoch_seconds"]
        self._prior_records = metadata["earlier_training"]
        if self._history and processes.is_main_process():
            history.write_history(self._run.folder, self._history)
        step = int(self.state.step)
        if self._is_best_state() and not self._run.best_checkpoint.has_valid_checkpoint(step):
            log.warning("The best checkpoint is corrupt or missing. Saving it again from the latest.")
            self._save_best_checkpoint(self._compute_metrics(self._validation_examples))
        log.info("Resuming after step %d of %d.", step, self._config.epochs * self._sampler.steps_per_epoch)

    def train(self, train_step: TrainStepFn, read_batch: ReadBatchFn) -> None:
        """Runs the remaining epochs. On SIGINT or SIGTERM it saves, and raises KeyboardInterrupt."""
        with interrupts.defer_interrupts() as stop_requested:
            while not self.is_finished():
                epoch = self.finished_epochs + 1
                self._train_epoch(epoch, train_step, read_batch, stop_requested)
                self._finish_epoch(epoch)
                if any(processes.gather_from_processes(stop_requested.is_set())):
                    raise KeyboardInterrupt

    def _create_state(self, variables: Variables) -> TrainState:
        return create_train_state(
            variables,
            self._spec.optimizer,
            frozen_modules=self._frozen_modules,
            use_ema=bool(self._spec.ema_decay),
        )

    def _train_epoch(
        self, epoch: int, train_step: TrainStepFn, read_batch: ReadBatchFn, stop_requested: threading.Event
    ) -> None:
        steps_per_epoch = self._sampler.steps_per_epoch
        steps = range(int(self.state.step), epoch * steps_per_epoch)
        epoch_batches = track_progress(
            batches.iterate_training_batches(read_batch, self._sampler, steps=steps),
            label=f"Epoch {epoch} on {self._dataset.title}",
            total=steps_per_epoch,
            initial=steps_per_epoch - len(steps),
        )
        start_time, previous_loss = time.monotonic(), None
        for step, batch in enumerate(epoch_batches, steps.start + 1):
            self.state, loss = train_step(self.state, devices.put_on_devices(batch, devices.SHARDED))
            # Checking the previous step's loss does not block on the step that was just dispatched.
            _check_finite(previous_loss, step=step - 1)
            previous_loss = loss
            if step == 1:
                log.info("The first step is done, with a loss of %.4f.", loss)
            # The epoch's last step is saved after validation.
            if step == steps.stop or (jax.process_count() > 1 and step % POLL_INTERVAL_STEPS):
                continue
            is_checkpoint_due = time.monotonic() - start_time >= 60 * self._config.checkpoint_minutes
            requests = processes.gather_from_processes([stop_requested.is_set(), is_checkpoint_due])
            must_stop, must_save = np.any(requests, axis=0)
            if must_stop or must_save:
                _check_finite((loss, self.state.variables), step=step)
                self._epoch_seconds += time.monotonic() - start_time
                self._save_latest_checkpoint()
                if must_stop:
                    raise KeyboardInterrupt
                start_time = time.monotonic()
        _check_finite(previous_loss, step=steps.stop)
        self._epoch_seconds += time.monotonic() - start_time

    def _finish_epoch(self, epoch: int) -> None:
        """Validates, appends a history row, and saves the checkpoints."""
        allocator.release_freed_memory()  # Validation and saving would fragment the heap that steps retain.
        state, step = devices.replicate_locally(self.state), int(self.state.step)
        _check_finite(state.variables, step=step)
        validation, optimizer = self._compute_metrics(self._validation_examples), self._spec.optimizer
        row: history.HistoryRow = {
            "epoch": epoch,
            "seconds": round(self._epoch_seconds, 3),
            "loss": float(state.epoch_loss.compute()) if epoch else None,
            "val_iou": fmean(image.iou for image in validation),
            "val_dice": fmean(image.dice for image in validation),
            "val_loss": fmean(image.loss for image in validation),
            "learning_rate": float(optimizer.get_learning_rate(step - 1, state.optimizer)) if epoch else None,
            "data": self._dataset.describe_split("val"),
        }
        self._history, self._epoch_seconds = [*self._history, row], 0.0
        # The best checkpoint is saved first: after a crash between the two saves, this method runs again.
        if self._is_best_state():
            self._save_best_checkpoint(validation)
        else:
            # On other hardware, a repeated epoch can score lower than it did before the crash.
            self._run.best_checkpoint.discard_from_step(step)
        optimizer_state = optimizer.update_plateau_state(state.optimizer, row["val_loss"])
        state = state.replace(optimizer=optimizer_state, epoch_loss=metrics.Average.empty())
        self.state = devices.put_on_devices(state, devices.REPLICATED)
        self._save_latest_checkpoint()
        metric_logging.write_epoch_metrics(self._run.folder, self._history, epochs=self._config.epochs)
        allocator.release_freed_memory()

    def _compute_metrics(self, examples: Examples) -> list[ValidationMetrics]:
        model = dataclasses.replace(self._model_template, variables=self.state.eval_variables)
        mask_source = ModelMaskSource(model, loss=self._validation_loss_fn)
        return compute_validation_metrics(mask_source, examples, label="Validating")

    def _is_best_state(self) -> bool:
        """Returns whether `state` is at the end of the epoch that `train.keep` selects so far."""
        if not self._history or int(self.state.step) != self.finished_epochs * self._sampler.steps_per_epoch:
            return False
        if self._config.keep == "last":
            return True
        return all(self._history[-1]["val_iou"] > row["val_iou"] for row in self._history[:-1])

    def _save_best_checkpoint(self, validation: list[ValidationMetrics]) -> None:
        flag_fraction = self._config.review_share
        if flag_fraction and not confidence_threshold.has_enough_correct_masks(validation):
            examples = self._dataset.get_split("train")
            indices = range(min(len(examples), MAX_THRESHOLD_TRAIN_IMAGES))
            validation = validation + self._compute_metrics([examples[index] for index in indices])
        leak_record, prior_records = duplicates.create_leak_record(self._dataset), self._prior_records
        if self.finished_epochs:  # The leak guard ignores the train split of a record at epoch 0.
            prior_records = [
                duplicates.remove_repeated_descriptors(each, leak_record) for each in prior_records
            ]
        metadata = self._history[-1] | {
            "review_below": confidence_threshold.select_confidence_threshold(
                validation,
                flag_fraction=flag_fraction,
                default=self._model_template.config.predict.review_below,
            ),
            "pictures": leak_record,
            "earlier_training": prior_records,
        }
        self._run.best_checkpoint.save(int(self.state.step), self.state.eval_variables, metadata)

    def _save_latest_checkpoint(self) -> None:
        metadata = {
            "history": self._history,
            "epoch_seconds": self._epoch_seconds,
            "earlier_training": self._prior_records,
        }
        self._run.latest_checkpoint.save(int(self.state.step), self.state, metadata)


def _check_finite(arrays: Any, *, step: int) -> None:
    if not all(np.isfinite(np.asarray(array)).all() for array in jax.tree.leaves(arrays)):
        raise UserError(
            f"The loss or the weights are not finite at step {step}, most likely because the learning rate is "
            "too high. The checkpoints are unchanged. Lower train.learning_rate, or set train.clip_norm."
        )
