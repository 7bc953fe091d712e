"""A run directory: the config and dataset that it was trained with, and its checkpoints."""

import contextlib
import json
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from lesion_io import tables
from lesion_io.errors import UserError
from mcan_jax import user_code
from mcan_jax.config.fields import (
    OPERATIONAL_FIELDS,
    flatten_config,
    get_code_references,
    get_flat_model_defaults,
    get_recorded_fields,
)
from mcan_jax.data.dataset import Dataset, get_public_title
from mcan_jax.data.sources import DIRECTORY_DATASETS
from mcan_jax.runtime import processes
from mcan_jax.storage.checkpoints import CheckpointDirectory, CheckpointMetadata
from mcan_jax.storage.history import HistoryRow, has_history, read_history
from mcan_jax.storage.migrations.runs import (
    RUN_FORMAT,
    check_format_version,
    migrate_best_checkpoint,
    migrate_run_record,
)
from mcan_jax.storage.model_file import TrainedModel
from mcan_jax.storage.trust import find_changed_code

SPLITTING_FIELDS = ("group_duplicates", "duplicate_search")
# The dataset is compared by its digest, so the fields that locate and decode it may change.
READING_FIELDS = ("source", "also", "groups", "prediction_value", "mask_orientation", "unannotated")
UNCOMPARED_FIELDS = (*(f"data.{field}" for field in (*READING_FIELDS, *SPLITTING_FIELDS)), *OPERATIONAL_FIELDS)
TRAIN_FIELDS_WITH_PATHS = ("init_from", "teacher")


class Run:
    """A training run, as `mcan_jax.train` returns it. As a model source, it resolves to its best checkpoint.

    Attributes:
        folder: The run directory.
        history: A dict for each epoch, with the columns of history.csv.
    """

    def __init__(self, directory: Path, *, trusted_code: Collection[str] = ()) -> None:
        self.folder, self.trusted_code = directory, trusted_code
        self.name = directory.resolve().name
        self.latest_checkpoint = CheckpointDirectory(directory / "checkpoints" / "latest")
        self.best_checkpoint = CheckpointDirectory(directory / "checkpoints" / "best")
        self.targets_directory = directory / "targets"
        self._record_path = directory / "config.json"

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def history(self) -> list[HistoryRow]:
        return read_history(self.folder)

    def read_config(self) -> ConfigDict:
        return ConfigDict(self._read_record()["config"]).lock()

    def read_code_digests(self) -> dict[str, str]:
        """Returns the digest of each of the user's definitions that the run uses, keyed by reference."""
        references = get_code_references(self.read_config())  # Only these pass the trust check.
        return {name: digest for name, digest in self._read_record()["code"].items() if name in references}

    def has_best_checkpoint(self) -> bool:
        return self.best_checkpoint.exists()

    def load_best_model(self) -> TrainedModel:
        """Restores the checkpoint that `train.keep` selected."""
        if not self.has_best_checkpoint():
            raise UserError(
                f"{self.folder} has no run that has finished an epoch. Train first, and then pass the same "
                "--config and overrides, or name the run directory."
            )
        record, config = self._read_record(), self.read_config()
        variables, metadata = migrate_best_checkpoint(*self.best_checkpoint.restore())
        if config.train.review_share and metadata["review_below"] is not None:
            config.predict.review_below = metadata["review_below"]
        training = [*_get_inherited_records(metadata), _create_training_record(config, record, metadata)]
        return TrainedModel.from_config(config, variables, training, record["code"])

    def remove_targets(self) -> None:
        shutil.rmtree(self.targets_directory, ignore_errors=True)

    def check_config(self, config: ConfigDict, *, fields: Collection[str] | None = None) -> None:
        """Raises UserError if `config` differs from the run's in one of `fields`, or by default in any."""
        if not self._has_checkpoints():
            return
        stored, requested = flatten_config(self.read_config()), flatten_config(config)
        if stored["model.name"] == config.model.name:
            # A user's subclass inherits the fields that a release adds to a built-in model.
            defaults = get_flat_model_defaults(config.model.name)
            stored, requested = defaults | stored, defaults | requested
        differences = [
            f"{field} is {stored.get(field, 'absent')} there and {requested.get(field, 'absent')} here"
            for field in sorted(stored.keys() | requested.keys())
            if stored.get(field) != requested.get(field)
            and field not in UNCOMPARED_FIELDS
            and (fields is None or field in fields)
        ]
        if not differences:
            return
        remedy = f"Use another --workdir, or resume that run with --workdir={self.folder} and no config."
        if any(line.startswith("train.epochs ") for line in differences):
            remedy += (
                " Its learning-rate schedule depends on its length. To continue from its best weights with "
                f"a new schedule, pass another --workdir and --config.train.init_from={self.folder}."
            )
        raise UserError(f"{self.folder} has a run with another config: {'; '.join(differences)}. {remedy}")

    def check_code(self) -> None:
        """Raises UserError if the user's code has changed. Call `check_config` before this import."""
        if self._has_checkpoints() and (changed := find_changed_code(self.read_code_digests())):
            raise UserError(
                f"{self.folder} has a run that was trained with other code: {' and '.join(changed)} has "
                "changed since. Use another --workdir, or undo the change."
            )

    def copy_split_settings_to(self, config: ConfigDict) -> None:
        """Makes `config` generate the run's splits, since releases differ in the duplicates that they group."""
        if self._has_checkpoints():
            stored = self.read_config()
            for field in SPLITTING_FIELDS:
                config.data[field] = stored.data[field]

    def check_data(self, dataset: Dataset) -> None:
        """Raises UserError if the digest of `dataset` differs from that of the run's."""
        if self._has_checkpoints() and (stored := self._read_record()["data"])["digest"] != dataset.digest:
            raise UserError(
                f"{self.folder} has a run on other data: the images, masks or splits differ. It was trained "
                f"on {_describe_data(stored)}, and this is {_describe_data(_create_data_record(dataset))}. "
                "Name the same files as data.source and data.also, or train in another --workdir."
            )

    @contextlib.contextmanager
    def lock_for_training(self, config: ConfigDict, dataset: Dataset) -> Iterator[None]:
        """Locks the directory and records `config` and `dataset`. All processes must share the directory."""
        is_main = processes.is_main_process()
        with self._lock_and_write_record(config, dataset) if is_main else contextlib.nullcontext():
            processes.sync_processes()
            if not self._record_path.exists():
                raise UserError(f"This process cannot see {self._record_path}. Use a shared --workdir.")
            if len(set(processes.gather_from_processes(_serialize_run_identity(config, dataset)))) > 1:
                raise UserError("The processes differ in their config or data. Give each the same command.")
            yield

    @contextlib.contextmanager
    def _lock_and_write_record(self, config: ConfigDict, dataset: Dataset) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.folder}. Wait, or use another --workdir."
            ) from None
        with lock:
            self.check_config(config)
            self.check_code()
            self.check_data(dataset)
            if has_history(self.folder) and not self.latest_checkpoint.exists():
                raise UserError(
                    f"{self.folder} has a history but no checkpoints/latest, so it cannot resume, and "
                    "restarting would overwrite its best checkpoint. Score it with --mode=eval, or "
                    "use another --workdir."
                )
            if self._record_path.exists():
                self._read_record()  # Raises instead of overwriting another program's config.json.
            record = {
                "format_version": RUN_FORMAT,
                "config": config.to_dict(),
                "code": {name: user_code.compute_code_digest(name) for name in get_code_references(config)},
                "data": _create_data_record(dataset),
            }
            tables.write_json(self._record_path, record)
            yield

    def _has_checkpoints(self) -> bool:
        return self.latest_checkpoint.exists() or self.has_best_checkpoint()

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record_path.read_bytes())
            check_format_version(self.folder, record["format_version"], newest=RUN_FORMAT)
            record["data"] = {name: record["data"][name] for name in ("title", "source", "splits", "digest")}
            return migrate_run_record(record)
        except UserError:
            raise
        except OSError, ValueError, KeyError, TypeError, AttributeError:
            raise UserError(
                f"{self._record_path} is missing, corrupt or not a run's. Restore it, or use another --workdir."
            ) from None


def _get_inherited_records(metadata: CheckpointMetadata) -> list[dict[str, Any]]:
    """Returns the initial and teacher models' training records, without this run's leak record.

    A leak record takes half a kilobyte for each image.
    """
    leak_record = metadata["pictures"]
    repeated = leak_record.items() if metadata["epoch"] and "landmarks" in leak_record else ()
    return [
        dict(item for item in each.items() if item not in repeated) for each in metadata["earlier_training"]
    ]


def _create_training_record(
    config: ConfigDict, record: dict[str, Any], metadata: CheckpointMetadata
) -> dict[str, Any]:
    """The model may be published, so the result has no path, which could identify a patient."""
    data = record["data"]
    title = data["title"]
    if config.data.also or config.data.name in DIRECTORY_DATASETS:
        title = get_public_title(config.data.name, config.data.also)
    train = get_recorded_fields(config, "train")
    is_fine_tuned = config.train.init_from and not config.train.init_partial
    return {
        "data": {"title": title, "splits": data["splits"], "digest": data["digest"]},
        "epoch": metadata["epoch"],
        "val_iou": metadata["val_iou"],
        "pretrained": [name for name, source in config.pretrained.items() if source and not is_fine_tuned],
        "distilled": bool(config.train.teacher),
        "code": sorted(record["code"].values()),
        "seed": config.seed,
        "augment": get_recorded_fields(config, "augment"),
        "train": {name: value for name, value in train.items() if name not in TRAIN_FIELDS_WITH_PATHS},
        **metadata["pictures"],
    }


def _serialize_run_identity(config: ConfigDict, dataset: Dataset) -> str:
    """Returns text that is equal on all hosts of one run, whose data paths may differ."""
    return repr(
        (flatten_config(config) | {"data.source": dataset.digest, "data.also": "", "data.groups": ""}).items()
    )


def _create_data_record(dataset: Dataset) -> dict[str, Any]:
    counts = {split: dataset.describe_count(split) for split in dataset.splits}
    return {"title": dataset.title, "source": dataset.source, "splits": counts, "digest": dataset.digest}


def _describe_data(data_record: dict[str, Any]) -> str:
    counts = ", ".join(f"{split} {count}" for split, count in data_record["splits"].items())
    return f"{data_record['title']} ({counts}; digest {data_record['digest']})"
