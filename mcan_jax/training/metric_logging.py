"""Writes an epoch's metrics to the log, to history.csv and to TensorBoard event files."""

import contextlib
import logging
from pathlib import Path

from tensorboard.summary import Writer

from mcan_jax.runtime import processes
from mcan_jax.storage.history import HistoryRow, write_history

log = logging.getLogger(__name__)


def write_epoch_metrics(run_directory: Path, history: list[HistoryRow], *, epochs: int) -> None:
    """Reports the last row of `history`, on the main process only. `epochs` is the run's length."""
    if not processes.is_main_process():
        return
    row = history[-1]
    if row["epoch"]:
        log.info(
            "Epoch %d of %d: %.0f s, loss %.4f, val IoU %.4f (%s)",
            *(row["epoch"], epochs, row["seconds"], row["loss"], row["val_iou"], row["data"]),
        )
    else:
        log.info("Epoch 0, the initial weights: val IoU %.4f (%s)", row["val_iou"], row["data"])
    write_history(run_directory, history)
    with contextlib.closing(Writer(str(run_directory / "tensorboard"))) as writer:
        for name, value in row.items():
            if isinstance(value, float):
                writer.add_scalar(f"{row['data']}/{name}", value, row["epoch"])
