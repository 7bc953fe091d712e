"""A job's output directory: its Parquet shards, and the record of the settings and inputs that made them.

Each shard appears atomically and has its rows' keys, so the shards are the checkpoint. Ray Data's own
checkpoints would read every finished image again before filtering it out.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import filelock
import pyarrow as pa
from pyarrow import fs, parquet

from lesion_io.errors import DataError, UserError
from lesion_io.parallel import map_in_threads
from mcan_jax.batch.listing import InputFile
from mcan_jax.batch.predictor import ERROR_COLUMN

FORMAT_VERSION = 1
# Parquet readers skip the names that start with an underscore or a dot.
SETTINGS_FILE, INPUTS_FILE, LOCK_FILE = "_job.json", "_inputs.json.gz", "_lock"
PARTIAL_PREFIX = ".partial-"
SHARD_NAME_PATTERN = re.compile(r"part-[0-9a-f]{32}\.parquet")
log = logging.getLogger(__name__)


@dataclasses.dataclass
class FinishedRows:
    keys: set[str | int] = dataclasses.field(default_factory=set)
    flagged_count: int = 0
    errors: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class OutputDirectory:
    """The directory `path` in `filesystem`. `key_column` identifies a row across runs. Picklable."""

    filesystem: fs.FileSystem
    path: str
    key_column: str

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Creates the directory, locks it if it is local, and removes the partial files of killed workers."""
        if self.filesystem.get_file_info(self.path).is_file:
            raise UserError(f"{self.path} is a file. Name a directory as --output.")
        self.filesystem.create_dir(self.path)
        names = self._list_names()
        visible_names = {name for name in names if not name.startswith(".")}
        if SETTINGS_FILE not in names and visible_names - {INPUTS_FILE, LOCK_FILE}:
            raise UserError(f"{self.path} has files that are not from --mode=batch. Use another --output.")
        with contextlib.ExitStack() as stack:
            if isinstance(self.filesystem, fs.LocalFileSystem):
                try:
                    stack.enter_context(filelock.FileLock(f"{self.path}/{LOCK_FILE}", timeout=0))
                except filelock.Timeout:
                    raise UserError(f"Another job is writing to {self.path}. Wait until it ends.") from None
            for name in self._list_names():
                if name.startswith(PARTIAL_PREFIX):
                    self.filesystem.delete_file(f"{self.path}/{name}")
            yield

    def check_job(self, settings: Mapping[str, Any], files: Sequence[InputFile]) -> dict[str, Any]:
        """Raises UserError if there are shards from other `settings`, or if one of `files` has changed since.

        Returns:
            The signatures of `files` and of all earlier inputs, by path, for `record_job`.
        """
        signatures = {file.path: [file.size, file.mtime_ns] for file in files}
        if not self._list_shards():
            return signatures
        self._check_settings(settings)
        return self._merge_signatures(signatures)

    def record_job(self, settings: Mapping[str, Any], signatures: Mapping[str, Any]) -> None:
        self._write_json(INPUTS_FILE, signatures)
        self._write_json(SETTINGS_FILE, {"format_version": FORMAT_VERSION, "settings": settings}, indent=2)

    def write_shard(self, table: pa.Table) -> None:
        """Writes `table` under a name that depends on its keys, so a retried task replaces its own shard."""
        digest = hashlib.blake2b(json.dumps(table[self.key_column].to_pylist()).encode(), digest_size=16)
        with self._open_atomic(f"part-{digest.hexdigest()}.parquet") as stream:
            parquet.write_table(table, stream)

    def read_finished_rows(self) -> FinishedRows:
        """Summarizes the shards. One that repeats another's row is deleted, so that its rows are pending.

        That happens only if two jobs wrote at once, as object storage has no lock to prevent it.
        """
        finished, paths = FinishedRows(), self._list_shards()
        for path, (keys, flags, errors) in zip(paths, map_in_threads(self._read_shard, paths), strict=True):
            if not finished.keys.isdisjoint(keys):
                log.warning("Deleting %s, since it repeats rows of another shard.", path)
                self.filesystem.delete_file(path)
                continue
            finished.keys.update(keys)
            finished.flagged_count += sum(map(bool, flags))
            finished.errors += filter(None, errors)
        return finished

    def _read_shard(self, path: str) -> list[list[Any]]:
        try:
            with parquet.ParquetFile(path, filesystem=self.filesystem) as file:
                # Our columns are the last ones, and have a prefix if the input has the same name.
                names = file.schema_arrow.names[::-1]
                columns = [next(n for n in names if n.endswith(name)) for name in ("review", ERROR_COLUMN)]
                table = file.read([self.key_column, *columns])
        except pa.ArrowInvalid:
            raise DataError(f"{path} is corrupt. Delete it, and its images will be predicted again.") from None
        return [column.to_pylist() for column in table.columns]

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        record = self._read_json(SETTINGS_FILE)
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a later release. Upgrade mcan-jax.")
        for name, stored_value in record["settings"].items():
            if settings.get(name) != stored_value:
                difference = (
                    "another model, or other predict fields"
                    if name == "model"
                    else f"--{name}={json.dumps(stored_value)}, not {json.dumps(settings.get(name))}"
                )
                raise UserError(
                    f"{self.path} has results from {difference}. Repeat the original options, or use another "
                    "--output."
                )

    def _merge_signatures(self, signatures: dict[str, Any]) -> dict[str, Any]:
        """Returns the stored signatures with the new ones. Raises UserError if a file has changed."""
        stored = self._read_json(INPUTS_FILE)
        if changed := [
            path for path, signature in stored.items() if signatures.get(path, signature) != signature
        ]:
            raise UserError(
                f"The results in {self.path} may be outdated, since input files have another size or "
                f"modification time: {len(changed)}, such as {changed[0]}. Use another --output, or rename "
                "those files to add them as new ones."
            )
        if missing := stored.keys() - signatures.keys():
            log.warning(
                "Input files that are gone, but keep their rows: %d, such as %s.", len(missing), min(missing)
            )
        return stored | signatures

    def _list_names(self) -> list[str]:
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return sorted(info.base_name for info in self.filesystem.get_file_info(selector))

    def _list_shards(self) -> list[str]:
        return [f"{self.path}/{name}" for name in self._list_names() if SHARD_NAME_PATTERN.fullmatch(name)]

    def _read_json(self, name: str) -> Any:
        try:
            with self.filesystem.open_input_stream(f"{self.path}/{name}") as stream:
                return json.loads(stream.read())
        except FileNotFoundError, ValueError:
            raise DataError(f"{self.path}/{name} is missing or corrupt. Use another --output.") from None

    def _write_json(self, name: str, value: Any, *, indent: int | None = None) -> None:
        with self._open_atomic(name) as stream:
            stream.write(json.dumps(value, indent=indent).encode())

    @contextlib.contextmanager
    def _open_atomic(self, name: str) -> Iterator[pa.NativeFile]:
        """Opens a hidden file, and renames it to `name` when it is complete. Arrow compresses a .gz file."""
        partial_path = f"{self.path}/{PARTIAL_PREFIX}{uuid.uuid4().hex}{'.gz' if name.endswith('.gz') else ''}"
        with self.filesystem.open_output_stream(partial_path) as stream:
            yield stream
        self.filesystem.move(partial_path, f"{self.path}/{name}")
