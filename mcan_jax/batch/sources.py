"""Creates the Ray dataset of a job's pending images, from image files, archives or Parquet files.

Each block becomes one task and one shard, so its size bounds a worker's memory and the work that a kill loses.
"""

import functools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import pyarrow as pa
import ray
import ray.data
from pyarrow import compute, fs, parquet

from lesion_io.errors import DataError, UserError
from lesion_io.parallel import map_in_threads
from mcan_jax.batch import archives, columns
from mcan_jax.batch.listing import InputKind, InputListing

FILE_KEY_COLUMN, PARQUET_KEY_COLUMN = "file", "row_hash"
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS, MAX_BLOCK_BYTES = 8, 500, 64 << 20
MIN_BLOCKS_PER_CPU = 8  # So that the last blocks leave few CPUs idle.
CPUS_PER_READER = 4


class PendingImages(NamedTuple):
    dataset: ray.data.Dataset | None  # None if every image has a row.
    pending_count: int
    total_count: int  # Including those that have a row.


def get_key_column(kind: InputKind) -> str:
    return PARQUET_KEY_COLUMN if kind is InputKind.PARQUET else FILE_KEY_COLUMN


def read_pending_images(
    listing: InputListing, image_column: str, finished_keys: Collection[Any]
) -> PendingImages:
    """Returns the images whose keys are not in `finished_keys`, with the images in `image_column`."""
    read = {
        InputKind.IMAGES: _read_image_files,
        InputKind.ARCHIVES: _read_archives,
        InputKind.PARQUET: _read_parquet_files,
    }[listing.kind]
    return read(listing, image_column, finished_keys)


def _read_image_files(
    listing: InputListing, image_column: str, finished_keys: Collection[Any]
) -> PendingImages:
    """Ray fuses this read with the prediction, so each worker reads its own files."""
    files = [file for file in listing.files if file.path not in finished_keys]
    if not files:
        return PendingImages(None, 0, len(listing.files))
    block_rows, _ = _plan_blocks(len(files), sum(file.size for file in files))
    ray.data.DataContext.get_current().target_max_block_size = MAX_BLOCK_BYTES
    dataset = ray.data.read_binary_files(
        [file.path for file in files],
        filesystem=listing.filesystem,
        include_paths=True,
        override_num_blocks=math.ceil(len(files) / block_rows),
    )
    dataset = dataset.map_batches(_nest_file_columns, fn_args=[image_column], batch_format="pyarrow")
    return PendingImages(dataset, len(files), len(listing.files))


def _read_archives(listing: InputListing, image_column: str, finished_keys: Collection[Any]) -> PendingImages:
    """A reader streams each archive's images as blocks, so one archive occupies every worker."""
    list_members = ray.remote(archives.list_members)
    tasks = [list_members.remote(listing.filesystem, file.path) for file in listing.files]
    members_by_path = dict(zip((file.path for file in listing.files), ray.get(tasks), strict=True))
    if not (total_count := sum(map(len, members_by_path.values()))):
        raise UserError(
            f"{', '.join(listing.roots)} has no images. An archive inside an archive is not opened."
        )
    pending = {
        path: pending_members
        for path, members in members_by_path.items()
        if (pending_members := [member for member in members if member.path not in finished_keys])
    }
    if not (sizes := [member.size for members in pending.values() for member in members]):
        return PendingImages(None, 0, total_count)
    _, block_bytes = _plan_blocks(len(sizes), sum(sizes))
    ray.data.DataContext.get_current().target_max_block_size = block_bytes
    source = _ArchiveDatasource(listing.filesystem, pending, image_column)
    dataset = ray.data.read_datasource(source, override_num_blocks=len(pending), **_get_reader_options())
    return PendingImages(dataset, len(sizes), total_count)


def _read_parquet_files(
    listing: InputListing, image_column: str, finished_keys: Collection[Any]
) -> PendingImages:
    """Ray keys each row by a hash of its file's path and its index in that file."""
    paths = [file.path for file in listing.files]
    read_size = functools.partial(_read_parquet_size, listing.filesystem, image_column)
    total_count, total_bytes = map(sum, zip(*map_in_threads(read_size, paths), strict=True))
    if not total_count:
        raise UserError(f"{', '.join(listing.roots)} has no rows.")
    _, block_bytes = _plan_blocks(total_count, total_bytes)
    ray.data.DataContext.get_current().target_max_block_size = block_bytes
    # By default, Ray starts eight processes to read the footers.
    with mock.patch.dict(os.environ, RAY_DATA_PARQUET_FOOTER_NUM_ACTORS="1"):
        dataset = ray.data.read_parquet(
            paths,
            filesystem=listing.filesystem,
            file_extensions=None,
            include_row_hash=True,
            merge_schema=len(paths) > 1,
            **_get_reader_options(),
        )
    if finished_keys:
        keys = pa.array(finished_keys, pa.uint64())
        dataset = dataset.map_batches(_drop_finished_rows, fn_args=[keys], batch_format="pyarrow")
    # A removed file's rows are among `finished_keys`, so only the read can tell that nothing is pending.
    return PendingImages(dataset, max(total_count - len(finished_keys), 0), total_count)


class _ArchiveDatasource(ray.data.Datasource):
    def __init__(
        self, filesystem: fs.FileSystem, members: dict[str, list[archives.ArchiveMember]], image_column: str
    ) -> None:
        super().__init__()
        self._read_tasks = [
            ray.data.ReadTask(
                functools.partial(_read_archive_blocks, filesystem, path, ray.put(each), image_column),
                ray.data.block.BlockMetadata(len(each), sum(member.size for member in each), None, None),
            )
            for path, each in members.items()
        ]

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        return self._read_tasks


def _read_archive_blocks(
    filesystem: fs.FileSystem, path: str, members: ray.ObjectRef, image_column: str
) -> Iterator[pa.Table]:
    """Yields a table for each image. Ray combines them into blocks of `target_max_block_size`."""
    for member_path, content in archives.read_members(filesystem, path, ray.get(members)):
        yield _nest_file_columns(pa.table({"bytes": [content], "path": [member_path]}), image_column)


def _nest_file_columns(table: pa.Table, image_column: str) -> pa.Table:
    """Returns the columns `bytes` and `path` as one struct column."""
    return pa.table({image_column: table.to_struct_array()})


def _drop_finished_rows(table: pa.Table, finished_keys: pa.Array) -> pa.Table:
    return table.filter(compute.invert(compute.is_in(table[PARQUET_KEY_COLUMN], finished_keys)))


def _read_parquet_size(filesystem: fs.FileSystem, image_column: str, path: str) -> tuple[int, int]:
    """Checks the columns of the file at `path`, and returns its row count and uncompressed size."""
    try:
        metadata = parquet.read_metadata(path, filesystem=filesystem)
    except pa.ArrowInvalid:
        raise DataError(f"{path} is corrupt or incomplete, or is not a Parquet file.") from None
    names: Sequence[str] = metadata.schema.to_arrow_schema().names
    columns.check_image_column(image_column, names)
    if PARQUET_KEY_COLUMN in names:
        raise UserError(f"{path} has a column {PARQUET_KEY_COLUMN}, which the job would replace. Rename it.")
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    return metadata.num_rows, sum(row_group.total_byte_size for row_group in row_groups)


def _plan_blocks(row_count: int, total_bytes: int) -> tuple[int, int]:
    """Returns the target size of a block in rows, and in bytes."""
    row_bytes = max(total_bytes // row_count, 1)
    rows = min(max(row_count // (MIN_BLOCKS_PER_CPU * _count_cpus()), MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    rows = max(min(rows, MAX_BLOCK_BYTES // row_bytes), 1)
    return rows, rows * row_bytes


def _get_reader_options() -> dict[str, int]:
    """A reader mostly waits for the workers, so it reserves no CPU. That also stops Ray from fusing the two."""
    return {"num_cpus": 0, "concurrency": math.ceil(_count_cpus() / CPUS_PER_READER)}


def _count_cpus() -> int:
    return max(int(ray.cluster_resources().get("CPU", 0)), 1)
