"""The builders, and all other code that imports TFDS. Importing this package registers them with TFDS."""

from tfds_isic.builders.base import LesionBuilder
from tfds_isic.builders.ham10000 import Ham10000
from tfds_isic.builders.isic import Isic2016, Isic2017, Isic2018
from tfds_isic.builders.lesion_folder import LesionFolder
from tfds_isic.builders.pad_ufes import PadUfes
from tfds_isic.builders.ph2 import Ph2
from tfds_isic.builders.synthetic import SyntheticLesions

__all__ = [
    "Ham10000",
    "Isic2016",
    "Isic2017",
    "Isic2018",
    "LesionBuilder",
    "LesionFolder",
    "PadUfes",
    "Ph2",
    "SyntheticLesions",
]
