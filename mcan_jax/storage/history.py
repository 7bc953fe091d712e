"""Reads and writes history.csv, which has a run's metrics for each epoch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lesion_io import tables

HISTORY_FILE = "history.csv"
HistoryRow = dict[str, Any]


def has_history(directory: Path) -> bool:
    return (directory / HISTORY_FILE).exists()


def read_history(directory: Path) -> list[HistoryRow]:
    """Returns the rows with numbers parsed. Epoch 0, which validates train.init_from, has a loss of None."""
    rows = tables.read_csv(directory / HISTORY_FILE) if has_history(directory) else []
    return [{column: _parse_cell(column, cell) for column, cell in row.items()} for row in rows]


def write_history(directory: Path, history: list[HistoryRow]) -> None:
    tables.write_csv(directory / HISTORY_FILE, history)


def sum_training_seconds(history: Sequence[HistoryRow]) -> float | None:
    """Returns the total time in training steps, or None if `history` is empty or lacks a `seconds` value."""
    seconds = [row.get("seconds") for row in history]
    return sum(filter(None, seconds)) if seconds and None not in seconds else None


def _parse_cell(column: str, cell: str) -> Any:
    if column == "data":
        return cell
    try:
        return int(cell) if column == "epoch" else float(cell)
    except ValueError:
        return None
