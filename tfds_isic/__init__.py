"""TFDS builders for skin-lesion segmentation. Importing this package registers them.

TFDS is slow to import, so the builders are imported lazily: together with TFDS, or on first attribute access.
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from tfds_isic.prepared_datasets import Reading
from tfds_isic.splitting import Splitting

if TYPE_CHECKING:
    from tfds_isic.builders import (
        Ham10000,
        Isic2016,
        Isic2017,
        Isic2018,
        LesionBuilder,
        LesionFolder,
        PadUfes,
        Ph2,
        SyntheticLesions,
    )

__all__ = [
    "Ham10000",
    "Isic2016",
    "Isic2017",
    "Isic2018",
    "LesionBuilder",
    "LesionFolder",
    "PadUfes",
    "Ph2",
    "Reading",
    "Splitting",
    "SyntheticLesions",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tfds_isic' has no attribute '{name}'")
    return getattr(importlib.import_module("tfds_isic.builders"), name)


wrapt.register_post_import_hook(lambda _: importlib.import_module("tfds_isic.builders"), "tensorflow_datasets")
