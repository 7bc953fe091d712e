"""Conversion between nested and flat dictionaries. Unlike `flax.traverse_util`, it does not import JAX."""

from collections.abc import Mapping
from typing import Any


def flatten_dict(tree: Mapping[str, Any], *, separator: str) -> dict[str, Any]:
    """Returns the leaves of `tree`, keyed by their paths joined with `separator`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            leaves = flatten_dict(value, separator=separator)
            flat |= {f"{key}{separator}{path}": leaf for path, leaf in leaves.items()}
        else:
            flat[key] = value
    return flat


def unflatten_dict(flat: Mapping[str, Any], *, separator: str) -> dict[str, Any]:
    """Inverts `flatten_dict`."""
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        *parent_keys, key = path.split(separator)
        subtree = tree
        for parent_key in parent_keys:
            subtree = subtree.setdefault(parent_key, {})
        subtree[key] = leaf
    return tree
