"""`train.init_partial`: copies the weights whose path and shape match, and lists the others."""

import logging
from collections.abc import Collection

from lesion_io.dictionaries import flatten_dict, unflatten_dict
from lesion_io.errors import UserError
from mcan_jax.models.interface import Variables

log = logging.getLogger(__name__)


def load_matching_variables(
    target: Variables, source: Variables, skipped_modules: Collection[str] = ()
) -> Variables:
    """Returns `target`, with each array outside `skipped_modules` that `source` has in the same shape."""
    source = {
        collection: {name: module for name, module in modules.items() if name not in skipped_modules}
        for collection, modules in source.items()
    }
    target_arrays, source_arrays = (flatten_dict(tree, separator="/") for tree in (target, source))
    matching = {
        path: array
        for path, array in source_arrays.items()
        if path in target_arrays and array.shape == target_arrays[path].shape
    }
    parameter_paths = [path for path in target_arrays if path.startswith("params/")]
    if not (loaded_count := sum(matching[path].size for path in parameter_paths if path in matching)):
        raise UserError("No weight of train.init_from matches this model's in name and shape. Remove it.")
    reshaped = {
        path: f"{list(source_arrays[path].shape)} there and {list(array.shape)} here"
        for path, array in target_arrays.items()
        if path in source_arrays and path not in matching
    }
    lines = [
        *(f"{path}: not in train.init_from" for path in _list_absent_subtrees(target_arrays, source_arrays)),
        *(f"{path}: not in this model" for path in _list_absent_subtrees(source_arrays, target_arrays)),
        *(f"{path}: {shapes}" for path, shapes in reshaped.items()),
    ]
    total_count = sum(target_arrays[path].size for path in parameter_paths)
    left_out = "".join(f"\n  - {line}" for line in lines)
    log.info(
        "Loaded %s of %s parameters. Left out:%s", f"{loaded_count:,}", f"{total_count:,}", left_out or " none."
    )
    return unflatten_dict(target_arrays | matching, separator="/")


def _list_absent_subtrees(paths: Collection[str], other_paths: Collection[str]) -> list[str]:
    """Returns the shortest prefix of each of `paths` that is a prefix of none of `other_paths`."""
    other_prefixes = {prefix for path in other_paths for prefix in _list_prefixes(path)}
    absent = (next((each for each in _list_prefixes(path) if each not in other_prefixes), "") for path in paths)
    return sorted(set(absent) - {""})


def _list_prefixes(path: str) -> list[str]:
    keys = path.split("/")
    return ["/".join(keys[:length]) for length in range(1, len(keys) + 1)]
