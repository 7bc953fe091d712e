"""Starts or resumes a run: checks the config against the stored run, prepares the data, and runs the loop."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.errors import JaxRuntimeError
from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax.config.fields import get_code_references
from mcan_jax.data import duplicates
from mcan_jax.data.batches import EpochSampler
from mcan_jax.data.dataset import Dataset
from mcan_jax.evaluation.dataset_loading import load_dataset
from mcan_jax.models.encoders import pretrained
from mcan_jax.runtime import devices, execution, settings
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.storage.run import Run
from mcan_jax.storage.sources import open_model, read_model
from mcan_jax.storage.trust import TrustPolicy
from mcan_jax.training import initialization, planning, targets
from mcan_jax.training.loop import Trainer
from mcan_jax.training.step import create_train_step

log = logging.getLogger(__name__)


def run_training(config: ConfigDict, workdir: Path, *, trust: TrustPolicy) -> Run:
    """Trains to the last epoch, from the latest checkpoint in `workdir` if there is one.

    Args:
        config: A resolved config. Settings inherited from `train.init_from` or the stored run are set in it.
        workdir: The run directory.
        trust: The user code that `train.init_from` and `train.teacher` may import.
    """
    run = Run(workdir, trusted_code=get_code_references(config))
    use_tuned_allocator = planning.needs_tuned_allocator(config)
    with settings.tune_allocator_for_training() if use_tuned_allocator else contextlib.nullcontext():
        # These checks come first, since preparing the data can take long.
        source_weights, initial_model, teacher = load_run_inputs(config, run, trust=trust)
        run.copy_split_settings_to(config)

        dataset = load_dataset(config.data)
        if leaks := duplicates.find_cross_split_duplicates(dataset):
            log.warning(
                "%d images are duplicates across splits, which biases the scores upward: %s. "
                "--mode=prepare lists all.",
                *(len(leaks), leaks[0]),
            )
        sampler = _create_sampler(dataset, source_weights, batch_size=config.train.batch_size, seed=config.seed)
        try:
            _train_and_validate(config, run, dataset, sampler, initial_model=initial_model, teacher=teacher)
        except JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise UserError(
                "The device ran out of memory. Set a smaller train.micro_batch_size, such as 2."
            ) from None
    if config.train.init_from and run.load_best_model().training[-1]["epoch"] == 0:
        log.warning("No epoch beat the initial weights on validation, so they remain the run's best.")
    return run


def load_run_inputs(
    config: ConfigDict, run: Run, *, trust: TrustPolicy
) -> tuple[list[float], TrainedModel | None, TrainedModel | None]:
    """Returns the source weights, the initial model and the teacher. Raises UserError if `run` conflicts."""
    source_weights = planning.parse_source_weights(config)
    initial_model = _open_initial_model(config, run, trust)
    run.check_config(config)
    run.check_code()
    return source_weights, initial_model, _open_teacher(config, run, trust)


def _open_initial_model(config: ConfigDict, run: Run, trust: TrustPolicy) -> TrainedModel | None:
    """Opens `train.init_from` for a new run. A resumed run inherits from its stored config instead."""
    if not config.train.init_from:
        return None
    if run.latest_checkpoint.exists():
        initialization.inherit_settings(config, run.read_config())
        return None
    source = config.train.init_from
    # Partial loading reads only arrays, so the source's code may be untrusted, edited or gone.
    initial_model = read_model(source) if config.train.init_partial else open_model(source, trust)
    initialization.check_initial_model(config, initial_model)
    initialization.inherit_settings(config, initial_model.config)
    return initial_model


def _open_teacher(config: ConfigDict, run: Run, trust: TrustPolicy) -> TrainedModel | None:
    """Opens `train.teacher`, unless a resumed run has its probabilities cached."""
    is_cached = run.latest_checkpoint.exists() and (run.targets_directory / targets.TEACHER_FILE).exists()
    return open_model(config.train.teacher, trust) if config.train.teacher and not is_cached else None


def _create_sampler(
    dataset: Dataset, source_weights: Sequence[float], *, batch_size: int, seed: int
) -> EpochSampler:
    dataset.check_split_exists("train")
    sampler = EpochSampler(
        dataset.count_examples_by_source("train"), source_weights, batch_size=batch_size, seed=seed
    )
    if not sampler.steps_per_epoch:
        raise UserError(
            f"An epoch of the train split has {sampler.draws_per_epoch} images, fewer than a batch of "
            f"{batch_size}. Lower train.batch_size, or add images."
        )
    execution.check_batch_size(batch_size)
    return sampler


def _train_and_validate(
    config: ConfigDict,
    run: Run,
    dataset: Dataset,
    sampler: EpochSampler,
    *,
    initial_model: TrainedModel | None,
    teacher: TrainedModel | None,
) -> None:
    spec = planning.create_step_spec(config, steps_per_epoch=sampler.steps_per_epoch)
    trainer = Trainer(
        run,
        dataset,
        spec=spec,
        sampler=sampler,
        train_config=config.train,
        model_template=TrainedModel.from_config(config, {}),
        frozen_modules=pretrained.get_frozen_modules(config.pretrained),
    )
    log.info("Run %s: %s, on %s", run.folder, dataset.describe_split("train"), devices.describe_devices())
    with run.lock_for_training(config, dataset):
        if run.latest_checkpoint.exists():
            trainer.restore_checkpoint()
        else:
            trainer.initialize_state(
                initialization.create_initial_variables(config, initial_model),
                _collect_prior_records(dataset, initial_model, teacher),
                # New layers are untrained at epoch 0, so that epoch must not become the best checkpoint.
                validate=initial_model is not None
                and not config.train.init_partial
                and not initialization.adds_click_layers(config, initial_model),
            )
        if not trainer.is_finished():
            examples = _create_training_examples(config, run, dataset, teacher)
            executor = planning.create_executor(config, spec, trainer.state.variables)
            trainer.train(create_train_step(spec, executor), examples.read_batch)
    if trainer.finished_epochs < config.train.epochs:
        log.info(
            "Stopped early, after epoch %d: val_iou has not improved for %d epochs. To continue, raise "
            "train.early_stopping_patience.",
            *(trainer.finished_epochs, trainer.count_epochs_since_best()),
        )


def _collect_prior_records(
    dataset: Dataset, initial_model: TrainedModel | None, teacher: TrainedModel | None
) -> list[dict[str, Any]]:
    """Returns the records that the leak guard needs: a model also learns from its teacher's training data."""
    records = [each for each in teacher.training if each["data"]["digest"] != dataset.digest] if teacher else []
    return records + (initial_model.training if initial_model else [])


def _create_training_examples(
    config: ConfigDict, run: Run, dataset: Dataset, teacher: TrainedModel | None
) -> targets.TrainingExamples:
    examples, mask_levels, teacher_probabilities = dataset.get_split("train"), None, None

    def run_teacher() -> np.ndarray:
        assert teacher
        teacher_examples = load_dataset(config.data, image_size=teacher.config.data.image_size).get_split(
            "train"
        )
        return targets.compute_teacher_probabilities(teacher, teacher_examples, image_size=dataset.image_size)

    if config.train.levels:
        path = run.targets_directory / targets.LEVELS_FILE
        mask_levels = targets.load_or_compute_targets(path, lambda: targets.measure_mask_levels(dataset))
    if config.train.teacher:
        path = run.targets_directory / targets.TEACHER_FILE
        teacher_probabilities = targets.load_or_compute_targets(path, run_teacher)
    return targets.TrainingExamples(
        examples,
        image_size=dataset.image_size,
        default_level=config.predict.level,
        mask_levels=mask_levels,
        teacher_probabilities=teacher_probabilities,
        teacher_weight=config.train.teacher_share,
    )
