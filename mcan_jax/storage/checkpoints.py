"""Saves and restores Orbax checkpoints, with a checksum and a fallback to the previous checkpoint."""

import json
import logging
import shutil
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from lesion_io.errors import UserError
from mcan_jax.runtime import processes
from mcan_jax.storage.migrations.runs import RUN_FORMAT

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

CheckpointMetadata = dict[str, Any]  # Stored as the JSON item "notes".

log = logging.getLogger(__name__)


class CheckpointDirectory:
    """The two newest checkpoints of one kind, such as the latest or the best, each named after its step.

    Importing Orbax takes a second, so the methods import it lazily.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()

    def exists(self) -> bool:
        return bool(self._list_steps())

    def save(self, step: int, arrays: Any, metadata: CheckpointMetadata) -> None:
        """Saves a pytree synchronously, since the next training step donates its buffers."""
        import orbax.checkpoint as ocp

        metadata = metadata | {"format_version": RUN_FORMAT}
        metadata["checksum"] = _compute_checksum(arrays, metadata)
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), notes=ocp.args.JsonSave(metadata))
        self.discard_from_step(step)
        try:
            with self._create_manager() as manager:
                manager.save(step, args=items, force=True)  # Orbax commits it with an atomic rename.
        except Exception as error:  # Orbax and TensorStore raise many types, including Exception itself.
            raise UserError(
                f"A checkpoint cannot be saved in {self._directory} ({_summarize_error(error)}). The previous "
                "ones are intact. Fix the cause, and run the same command to resume."
            ) from error

    def discard_from_step(self, step: int) -> None:
        """Deletes the checkpoints at `step` or later, which are stale after a fallback to a previous one."""
        processes.sync_processes()
        for stored_step in self._list_steps():
            if stored_step >= step and processes.is_main_process():
                shutil.rmtree(self._directory / str(stored_step))
        processes.sync_processes()

    def restore(self, *, target: Any = None) -> tuple[Any, CheckpointMetadata]:
        """Returns the newest valid checkpoint as NumPy arrays, structured as `target` or as dicts."""
        errors: list[str] = []
        for step in reversed(self._list_steps()):
            try:
                restored = self._restore_step(step, target)
            except UserError as error:
                errors.append(str(error))
                continue
            if errors:
                log.warning("%s Using the previous checkpoint, from step %d.", " ".join(errors), step)
            return restored
        raise UserError(f"{' '.join(errors)} Restore it from a backup, or train again in another --workdir.")

    def has_valid_checkpoint(self, step: int) -> bool:
        try:
            return bool(self._restore_step(step, None))
        except UserError:
            return False

    def _create_manager(self) -> ocp.CheckpointManager:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=2,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            save_root_metadata=False,
            lightweight_initialize=True,  # Skips reading the existing checkpoints, which may be corrupt.
        )
        return ocp.CheckpointManager(self._directory, options=options)

    def _restore_step(self, step: int, target: Any) -> tuple[Any, CheckpointMetadata]:
        import orbax.checkpoint as ocp

        path = self._directory / str(step)
        try:
            tree = ocp.PyTreeCheckpointHandler().metadata(ocp.utils.epath.Path(path / "arrays")).tree
            restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
            items = ocp.args.Composite(
                arrays=ocp.args.PyTreeRestore(restore_args=restore_args), notes=ocp.args.JsonRestore()
            )
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                restored = checkpointer.restore(path, args=items)
            arrays, metadata = restored["arrays"], restored["notes"]
            if target is not None:
                arrays = _convert_to_structure(arrays, target)
            stored_checksum = metadata.pop("checksum", None)  # Run format 1 has none.
            if stored_checksum not in (None, _compute_checksum(arrays, metadata)):
                raise ValueError("checksum mismatch")
        except Exception as error:
            raise UserError(f"The checkpoint {path} is corrupt ({_summarize_error(error)}).") from error
        return arrays, metadata

    def _list_steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._directory.glob("*") if path.name.isdecimal())


def _convert_to_structure(arrays: Any, target: Any) -> Any:
    """Orbax restores dataclasses as dicts and tuples as lists, so the leaves are matched by key path."""

    def format_path(path: tuple[Any, ...]) -> str:
        return jax.tree_util.keystr(path, simple=True, separator="/")

    by_path = {format_path(path): array for path, array in jax.tree.leaves_with_path(arrays)}
    return jax.tree.map_with_path(lambda path, leaf: by_path[format_path(path)].reshape(leaf.shape), target)


def _compute_checksum(arrays: Any, metadata: CheckpointMetadata) -> int:
    """Returns a CRC-32 of the contents, since Orbax does not detect every corrupt byte."""
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for leaf in jax.tree.leaves(arrays):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum


def _summarize_error(error: Exception) -> str:
    text = str(error)
    if "No space left" in text:
        return "the disk is full"
    return text.partition("\n")[0][:120] or type(error).__name__
