"""Resolves what an evaluation scores: the mask source, the dataset, and the default output directory."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from mcan_jax.config.loading import compute_short_hash
from mcan_jax.data import sources
from mcan_jax.data.dataset import Dataset
from mcan_jax.evaluation.dataset_loading import load_dataset
from mcan_jax.evaluation.mask_files import FileMaskSource
from mcan_jax.evaluation.mask_sources import MaskSource, ModelMaskSource, MultiSizeImageLookup
from mcan_jax.storage.history import HistoryRow
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.storage.run import Run
from mcan_jax.storage.sources import ModelSource, find_run, open_model
from mcan_jax.storage.trust import TrustPolicy

log = logging.getLogger(__name__)


class NamedModel(NamedTuple):
    name: str
    trained: TrainedModel
    run: Run | None  # None for a model file.

    @property
    def image_size(self) -> int:
        return self.trained.config.data.image_size

    def read_history(self) -> list[HistoryRow]:
        return self.run.history if self.run else []


class EvaluationPlan(NamedTuple):
    name: str  # Of the model, the ensemble or the directory of masks.
    mask_source: MaskSource
    models: Sequence[NamedModel]  # Empty for a directory of masks.
    dataset: Dataset
    dataset_names: Sequence[str]  # `data.name`, and the names in `data.also`.
    split: str
    default_directory: Path


def open_named_model(source: ModelSource, trust: TrustPolicy, overrides: Mapping[str, Any]) -> NamedModel:
    """Opens `source` with the `predict` fields in `overrides`."""
    trained, run = open_model(source, trust), find_run(source)
    if run:
        # If the user's loss or augmentation was edited, the scores would be attributed to the new code.
        digests = run.read_code_digests()
        references = (digests.keys() & trust.trusted_references) - trained.code.keys()
        trust.check_unchanged({reference: digests[reference] for reference in references}, source=run)
    return NamedModel(Path(source).resolve().name, trained.with_overrides(overrides), run)


def find_run_on_source(models: Sequence[NamedModel], data_config: ConfigDict) -> Run | None:
    """Returns the first run among `models` that trained on the same `data.name` and `data.source`."""
    for run in (model.run for model in models if model.run):
        stored = run.read_config().data
        if (stored.name, stored.source) == (data_config.name, data_config.source):
            return run
    return None


def plan_run_evaluation(model: NamedModel, data_config: ConfigDict, split: str | None) -> EvaluationPlan:
    """Plans to score a run on its training dataset. `split` defaults to test, or to val if there is none."""
    assert model.run
    dataset = load_dataset(data_config, image_size=model.image_size)
    model.run.check_data(dataset)
    if not split and "test" not in dataset.splits:
        log.info("There is no test split. Scoring val, which selected the model's checkpoint or settings.")
        split = "val"
    return _plan_single_model(model, dataset, data_config, split or "test")


def plan_model_evaluation(
    models: Sequence[NamedModel], data_config: ConfigDict, split: str, *, source_run: Run | None
) -> EvaluationPlan:
    """Plans to score a model or an ensemble. `source_run` is the result of `find_run_on_source`."""
    if len(models) > 1:
        return _plan_ensemble(models, data_config, split)
    (model,) = models
    dataset = load_dataset(data_config, image_size=model.image_size)
    if source_run and not _is_run_dataset(model, dataset):
        log.warning(
            "These splits differ from the run's training splits. To use those, pass --workdir=%s.", source_run
        )
    return _plan_single_model(model, dataset, data_config, split)


def plan_mask_evaluation(mask_directory: Path, data_config: ConfigDict, split: str) -> EvaluationPlan:
    """Plans to score the mask files in `mask_directory`."""
    dataset, name = load_dataset(data_config), mask_directory.resolve().name
    mask_source = FileMaskSource(mask_directory, list_ids(dataset, split), value=dataset.prediction_value)
    directory = _get_default_directory(name, dataset, split, (mask_source.signature, dataset.image_size))
    return EvaluationPlan(name, mask_source, (), dataset, _list_dataset_names(data_config), split, directory)


def list_ids(dataset: Dataset, split: str) -> list[str]:
    return [example["id"].decode() for example in dataset.get_split(split)]


def _plan_single_model(
    model: NamedModel, dataset: Dataset, data_config: ConfigDict, split: str
) -> EvaluationPlan:
    if model.run and _is_run_dataset(model, dataset):
        directory = _get_directory_in_run(model.run, model.trained, dataset, split)
    else:
        directory = _get_default_directory(model.name, dataset, split, model.trained.compute_checksum())
    mask_source, dataset_names = ModelMaskSource(model.trained), _list_dataset_names(data_config)
    return EvaluationPlan(model.name, mask_source, [model], dataset, dataset_names, split, directory)


def _plan_ensemble(models: Sequence[NamedModel], data_config: ConfigDict, split: str) -> EvaluationPlan:
    members = [model.trained for model in models]
    image_sizes = dict.fromkeys(model.image_size for model in models)
    datasets = {size: load_dataset(data_config, image_size=size) for size in image_sizes}
    examples_by_size = {size: dataset.get_split(split) for size, dataset in datasets.items()}
    image_lookup = MultiSizeImageLookup(examples_by_size) if len(datasets) > 1 else None
    mask_source, dataset = ModelMaskSource(*members, image_lookup=image_lookup), datasets[max(datasets)]
    directory = _get_default_directory("ensemble", dataset, split, mask_source.ensemble.checksum)
    name = " + ".join(model.name for model in models)
    return EvaluationPlan(
        name, mask_source, models, dataset, _list_dataset_names(data_config), split, directory
    )


def _is_run_dataset(model: NamedModel, dataset: Dataset) -> bool:
    return dataset.digest == model.trained.training[-1]["data"]["digest"]


def _list_dataset_names(data_config: ConfigDict) -> list[str]:
    return [data_config.name, *(source.name for source in sources.parse_sources(data_config.also))]


def _get_directory_in_run(run: Run, trained: TrainedModel, dataset: Dataset, split: str) -> Path:
    """Returns a directory under the run's eval/. Its name has a hash if a `predict` override changes masks."""
    name = f"{dataset.slug}-{split}-epoch{trained.training[-1]['epoch']}"
    stored = run.read_config().predict
    if any(
        stored[field] != value for field, value in trained.config.predict.items() if field != "review_below"
    ):
        name += f"-{compute_short_hash(trained.compute_checksum())}"
    return run.folder / "eval" / name


def _get_default_directory(name: str, dataset: Dataset, split: str, mask_signature: object) -> Path:
    """Returns a directory under runs/eval/ that is unique to `mask_signature` and the dataset's content."""
    suffix = compute_short_hash((mask_signature, dataset.digest))
    return Path("runs", "eval", f"{name}-{dataset.slug}-{split}-{suffix}")
