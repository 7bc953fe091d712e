"""The dataset names, and the parser of `data.also`. It imports neither TFDS nor JAX."""

import re
from pathlib import Path
from typing import NamedTuple

from lesion_io.errors import UserError

# Each name's builder class in tfds_isic, and its variant.
DATASETS = {
    "synthetic": ("SyntheticLesions", "demo"),
    "synthetic_small": ("SyntheticLesions", "small"),
    "isic2016": ("Isic2016", "official"),
    "isic2017": ("Isic2017", "official"),
    "isic2017_paper": ("Isic2017", "paper"),
    "isic2018": ("Isic2018", "official"),
    "isic2018_paper": ("Isic2018", "paper"),
    "ph2": ("Ph2", "fixed"),
    "ham10000": ("Ham10000", "fixed"),
    "pad_ufes": ("PadUfes", "fixed"),
    "folder": ("LesionFolder", "folder"),
    "folder_paper": ("LesionFolder", "paper"),
}
DIRECTORY_DATASETS = ("folder", "folder_paper")  # These read the user's own files.
RESPLIT_DATASETS = ("isic2017_paper", "folder_paper")  # These follow the 7:3 protocol.
# A path may contain commas, so a comma is a separator only before a dataset name or at the end.
SEPARATOR_PATTERN = re.compile(rf",\s*(?=\w+:|(?:{'|'.join(DATASETS)})\s*(?:,|$)|$)")


class DataSource(NamedTuple):
    name: str  # A value of data.name.
    path: str  # A value of data.source, so it may be empty.


def parse_sources(text: str) -> list[DataSource]:
    """Parses a value of `data.also`, such as "ham10000:/data/ham,folder:ours". The paths become absolute."""
    sources = []
    for item in filter(None, map(str.strip, SEPARATOR_PATTERN.split(text))):
        name, _, path = item.partition(":")
        if name not in DATASETS or (name in DIRECTORY_DATASETS and not path):
            raise UserError(
                f"Invalid source '{item}' in data.also. Write comma-separated NAME:DIRECTORY items, as in "
                f"folder:my_data,ham10000:ham. The names are: {', '.join(DATASETS)}."
            )
        if path and name.startswith("synthetic"):
            raise UserError(
                f"data.also gives {name} a directory, but it is synthetic. For files, use folder:{path}."
            )
        sources.append(DataSource(name, str(Path(path).expanduser().resolve()) if path else ""))
    return sources


def resolve_source_paths(text: str) -> str:
    """Returns a value of `data.also` in canonical form, with absolute paths."""
    return ",".join(f"{name}:{path}" if path else name for name, path in parse_sources(text))
