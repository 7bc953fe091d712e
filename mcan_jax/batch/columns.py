"""Reads and appends the columns of a batch: a mapping, a pandas DataFrame or an Arrow table.

It imports pandas or pyarrow only for a caller that uses them.
"""

import copy
import importlib.util
import sys
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np

from lesion_io.errors import UserError

Batch = Any
CONFLICT_PREFIX = "predicted_"
ARROW_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string", bytes: "binary"}
PANDAS_TYPES = {bool: "boolean", int: "Int64", float: "Float64", str: "string", bytes: "binary[pyarrow]"}


class TypedColumn(list):
    """A list that keeps its type in Arrow. Otherwise a batch whose values are all None changes the schema."""

    def __init__(self, values: Iterable[Any] = (), value_type: type = str) -> None:
        super().__init__(values)
        self.value_type = value_type

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow

        return pyarrow.array(list(self), type or ARROW_TYPES[self.value_type])

    def to_pandas(self, index: Any) -> Any:
        import pandas

        lacks_type = self.value_type is bytes and not importlib.util.find_spec("pyarrow")
        return pandas.Series(list(self), index, object if lacks_type else PANDAS_TYPES[self.value_type])


def read_image_column(batch: Batch, name: str) -> Iterable[Any]:
    """Returns the values of the column `name`. Those of an Arrow column are converted one at a time."""
    check_image_column(name, _get_column_names(batch))
    # `datasets` decodes its Image feature on access, so one corrupt file would fail the whole batch.
    stored_table = getattr(batch, "pa_table", None) if name in getattr(batch, "keys_to_format", ()) else None
    if stored_table is not None and str(stored_table[name].type).startswith("struct"):
        batch = stored_table
    column = batch[name]
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
        raise UserError(
            f"BatchPredictor takes a batch, but '{name}' has a single {type(column).__name__}. Pass a list of "
            "images, use map_batches in Ray Data, or pass batched=True to datasets' map."
        )
    return (scalar.as_py() for scalar in column) if _is_instance(batch, "pyarrow", "Table") else column


def check_image_column(name: str, column_names: Collection[str]) -> None:
    if name not in column_names:
        raise UserError(
            f"The input has no column '{name}'. Set --image-column (in Python, image_column=) to one of: "
            f"{', '.join(map(str, column_names))}."
        )


def append_columns(batch: Batch, columns: Mapping[str, TypedColumn]) -> Batch:
    """Returns a shallow copy of `batch` with `columns`. A name that `batch` has gets `CONFLICT_PREFIX`."""
    existing_names = set(_get_column_names(batch))
    renamed: dict[str, Any] = {}
    for name, column in columns.items():
        while name in existing_names:
            name = CONFLICT_PREFIX + name
        renamed[name] = column

    if _is_instance(batch, "pandas", "DataFrame"):
        return batch.assign(**{name: column.to_pandas(batch.index) for name, column in renamed.items()})
    if _is_instance(batch, "pyarrow", "Table"):
        for name, column in renamed.items():
            batch = batch.append_column(name, column.__arrow_array__())
        return batch
    if _is_ray_data_batch(batch):  # Ray infers a list's type from its values, and ignores __arrow_array__.
        renamed = {name: column.__arrow_array__() for name, column in renamed.items()}
    # `copy` keeps a lazy batch of `datasets` lazy, so its images are not decoded and encoded again.
    result = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    result.update(renamed)
    return result


def _get_column_names(batch: Batch) -> list[str]:
    if _is_instance(batch, "pyarrow", "Table"):
        return batch.column_names
    if not (isinstance(batch, Mapping) or _is_instance(batch, "pandas", "DataFrame")):
        raise UserError(
            'A batch must be a mapping of columns, such as {"image": images}, a pandas DataFrame or an Arrow '
            f"table, not a {type(batch).__name__}."
        )
    return list(batch)


def _is_instance(batch: Batch, module_name: str, class_name: str) -> bool:
    return isinstance(batch, getattr(sys.modules.get(module_name), class_name, ()))


def _is_ray_data_batch(batch: Batch) -> bool:
    if "ray.data" not in sys.modules or not isinstance(batch, dict):
        return False
    ray = sys.modules["ray"]
    is_worker = ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    return is_worker and any(isinstance(column, np.ndarray) for column in batch.values())
