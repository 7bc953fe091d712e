"""`--mode=batch`: a resumable Ray Data job from images, archives or Parquet files to Parquet shards."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence

import pyarrow as pa
import ray
import ray.data

from lesion_io.errors import DataError, UserError, format_bullet_list
from lesion_io.progress import track_progress
from mcan_jax.batch import sources
from mcan_jax.batch.cluster import connect_to_ray
from mcan_jax.batch.listing import InputKind, list_inputs, resolve_address
from mcan_jax.batch.output import OutputDirectory
from mcan_jax.batch.predictor import ERROR_COLUMN, BatchPredictor
from mcan_jax.runtime import settings

MAX_LISTED_PROBLEMS = 5
BACKPRESSURE_RELEASE_INTERVAL_SECONDS = 300
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class JobSummary:
    """What one run did. `str` formats it for the user."""

    output: str
    written_count: int
    row_count: int  # Including the rows of earlier runs, as do `flagged_count` and `errors`.
    flagged_count: int
    errors: list[str]
    problems: list[str]  # The input files that have no row.

    def __str__(self) -> str:
        text = f"Rows written to {self.output}: {self.written_count}."
        if kept_count := self.row_count - self.written_count:
            text += f" Kept from before: {kept_count}."
        text += f" Flagged for review: {self.flagged_count}."
        for label, lines in (
            (f"Unreadable images, whose rows have `{ERROR_COLUMN}` set", self.errors),
            ("Skipped files, which have no row", self.problems),
        ):
            if lines:
                text += f"\n{label}: {len(lines)}, such as:{format_bullet_list(lines[:MAX_LISTED_PROBLEMS])}"
        return text

    def check(self) -> JobSummary:
        """Raises a UserError with the whole summary if files were skipped, or if no image was readable."""
        if self.problems or len(self.errors) == self.row_count:
            raise UserError(str(self))
        return self


def run_job(
    predictor: BatchPredictor, inputs: Sequence[str], output: str, *, ray_address: str | None = None
) -> JobSummary:
    """Writes a row to `output` for each image in `inputs` that has none.

    Args:
        predictor: The model and the options.
        inputs: Paths or URIs of directories, images, zip or tar archives, or Parquet files.
        output: The path or URI of a directory that is new, empty, or from the same job.
        ray_address: The cluster's address, or "auto". None starts a private instance on this machine.
    """
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # It logs plans, and tracebacks of our errors.
    output_filesystem, output_path = resolve_address(output)
    listing = list_inputs(inputs, output_directory=output_path)
    if listing.kind is not InputKind.PARQUET and predictor.image_column != "image":
        raise UserError(f"--image-column goes with Parquet files, but the input is {listing.kind.value}.")
    directory = OutputDirectory(output_filesystem, output_path, sources.get_key_column(listing.kind))
    job_settings = {"input": listing.roots, "input-kind": listing.kind.name.lower(), **predictor.settings}
    with directory.open():
        signatures = directory.check_job(job_settings, listing.files)
        with connect_to_ray(ray_address), _unwrap_ray_errors():
            _configure_data_context()
            kept_keys = directory.read_finished_rows().keys
            pending = sources.read_pending_images(listing, predictor.image_column, kept_keys)
            directory.record_job(job_settings, signatures)  # Not earlier, so a corrupt archive can be replaced.
            log.info("Images to predict: %d of %d.", pending.pending_count, pending.total_count)
            written_count = _write_shards(pending, predictor, directory)
        finished, kept_count = directory.read_finished_rows(), len(kept_keys)
    if len(finished.keys) != kept_count + written_count:
        raise UserError(
            f"{output_path} has {len(finished.keys)} rows instead of {kept_count + written_count}. Check that "
            "every node reaches this same directory and that no other job writes to it, then run again."
        )
    return JobSummary(
        output_path,
        written_count,
        len(finished.keys),
        finished.flagged_count,
        finished.errors,
        listing.problems,
    )


def _configure_data_context() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False  # They would count shards.
    # Ray lets a blocked reader emit a block every 10 seconds, so slow workers would make it spill to disk.
    context.output_backpressure_guard_release_interval_s = BACKPRESSURE_RELEASE_INTERVAL_SECONDS


def _write_shards(pending: sources.PendingImages, predictor: BatchPredictor, directory: OutputDirectory) -> int:
    """Runs the dataset, shows its progress, and returns the number of rows written."""
    if pending.dataset is None:
        return 0
    shards = pending.dataset.map_batches(_predict_shard, fn_args=[predictor, directory], batch_format="pyarrow")
    row_counts = (shard["row_count"] for shard in shards.iter_rows())
    rows = itertools.chain.from_iterable(map(range, row_counts))
    initial = pending.total_count - pending.pending_count
    return sum(1 for _ in track_progress(rows, label="Predicting", total=pending.total_count, initial=initial))


def _predict_shard(table: pa.Table, predictor: BatchPredictor, directory: OutputDirectory) -> pa.Table:
    _configure_worker()
    if table.num_rows:
        results = predictor(table)
        image_type = table[predictor.image_column].type
        is_path = pa.types.is_string(image_type) or pa.types.is_large_string(image_type)
        directory.write_shard(results if is_path else results.drop_columns(predictor.image_column))
    return pa.table({"row_count": [table.num_rows]})


@functools.cache
def _configure_worker() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # The task has reserved no GPU.
    settings.configure()


@contextlib.contextmanager
def _unwrap_ray_errors() -> Iterator[None]:
    """Raises a worker's error without its traceback, if the user can fix it."""
    try:
        yield
    except ray.exceptions.RayError as error:
        cause: BaseException | None = error
        while isinstance(cause, ray.exceptions.RayTaskError | ray.exceptions.UserCodeException):
            cause = cause.cause if isinstance(cause, ray.exceptions.RayTaskError) else cause.__cause__
        if isinstance(cause, UserError | DataError | OSError):
            raise cause from None
        raise
