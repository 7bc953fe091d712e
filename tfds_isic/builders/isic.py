"""The lesion-segmentation task of the ISIC 2016, 2017 and 2018 challenges."""

from pathlib import Path
from typing import ClassVar

import tensorflow_datasets as tfds

from lesion_io.errors import DataError, format_bullet_list
from tfds_isic.builders.base import LesionBuilder
from tfds_isic.downloads import IsicArchive, download_missing
from tfds_isic.layouts.unsupported_formats import report_archives
from tfds_isic.manifest import Manifest
from tfds_isic.splitting import PROTOCOL_7_3_LABEL, apply_7_3_protocol, split_by_hash

KIB, MIB, GIB = 2**10, 2**20, 2**30  # The challenge's site writes these as KB, MB and GB.

# The image archive and the mask archive of each split.
ArchivesBySplit = dict[str, tuple[IsicArchive, IsicArchive]]

ARCHIVES_2016: ArchivesBySplit = {
    "train": (
        IsicArchive(
            2016,
            "ISBI2016_ISIC_Part1_Training_Data",
            602 * MIB,
            "sha256:ad5b48fb7d9073f901d7ea353cc965360c003eabbce1c1f9cdd1c3c42bd90ba2",
        ),
        IsicArchive(
            2016,
            "ISBI2016_ISIC_Part1_Training_GroundTruth",
            6 * MIB,
            "sha256:81cff572b1cc0e6198ddddc1c8e14ea13dc9b10bfa316ee1877a4b183ddd876a",
        ),
    ),
    "test": (
        IsicArchive(
            2016,
            "ISBI2016_ISIC_Part1_Test_Data",
            232 * MIB,
            "sha256:5cb5766aecc0c2981b6fae544de790908c9e2465186e94965bfe88b413f63c99",
        ),
        IsicArchive(
            2016,
            "ISBI2016_ISIC_Part1_Test_GroundTruth",
            2 * MIB,
            "sha256:065df24f07424aea8fdfe9f392d70d1ff8fba21a66736e1d51dc8b108492020e",
        ),
    ),
}
ARCHIVES_2017: ArchivesBySplit = {
    "train": (
        IsicArchive(2017, "ISIC-2017_Training_Data", 5.8 * GIB, "md5:a14a7e622c67a358797ae59abb8a0b0c"),
        IsicArchive(
            2017, "ISIC-2017_Training_Part1_GroundTruth", 9 * MIB, "md5:77fdbeb6fbec4139937224416b250f4c"
        ),
    ),
    "val": (
        IsicArchive(2017, "ISIC-2017_Validation_Data", 878 * MIB, "md5:8d6419d942112f709894c0d82f6c9038"),
        IsicArchive(
            2017, "ISIC-2017_Validation_Part1_GroundTruth", 559 * KIB, "md5:64d3e68fa2deeb8a5e89aa8dec2efd44"
        ),
    ),
    "test": (
        IsicArchive(2017, "ISIC-2017_Test_v2_Data", 5.4 * GIB, "md5:5f6a0b5e1f2972bd1f5ea02680489f09"),
        IsicArchive(
            2017, "ISIC-2017_Test_v2_Part1_GroundTruth", 18 * MIB, "md5:b1742de6bd257faca3b2b21a4aa3b781"
        ),
    ),
}
ARCHIVES_2018: ArchivesBySplit = {
    "train": (
        IsicArchive(
            2018,
            "ISIC2018_Task1-2_Training_Input",
            10.4 * GIB,
            "sha256:80f98572347a2d7a376227fa9eb2e4f7459d317cb619865b8b9910c81446675f",
        ),
        IsicArchive(
            2018,
            "ISIC2018_Task1_Training_GroundTruth",
            26 * MIB,
            "sha256:99f8b2bb3c4d6af483362010715f7e7d5d122d9f6c02cac0e0d15bef77c7604c",
        ),
    ),
    "val": (
        IsicArchive(
            2018,
            "ISIC2018_Task1-2_Validation_Input",
            228 * MIB,
            "sha256:0ea920fcfe512d12a6e620b50b50233c059f67b10146e1479c82be58ff15a797",
        ),
        IsicArchive(
            2018,
            "ISIC2018_Task1_Validation_GroundTruth",
            742 * KIB,
            "sha256:f6911e9c0a64e6d687dd3ca466ca927dd5e82145cb2163b7a1e5b37d7a716285",
        ),
    ),
    "test": (
        IsicArchive(
            2018,
            "ISIC2018_Task1-2_Test_Input",
            2.2 * GIB,
            "sha256:e59ae1f69f4ed16f09db2cb1d76c2a828487b63d28f6ab85997f5616869b127d",
        ),
        IsicArchive(
            2018,
            "ISIC2018_Task1_Test_GroundTruth",
            9 * MIB,
            "sha256:2e8f6edce454a5bdee52485e39f92bd6eddf357e81f39018d05512175238ef82",
        ),
    ),
}

# The 1,816th and 2,075th of the 2,594 sorted training ids. Unlike indices, they also split a subset.
PAPER_FIRST_VAL_ID = "ISIC_0013819"
PAPER_FIRST_TEST_ID = "ISIC_0014624"
PAPER_SPLIT_HINT = "With only the training directories, use --config=mcan:isic2018_paper, which splits those."


class IsicBuilder(LesionBuilder):
    """The data of one challenge, published as an image archive and a mask archive for each split."""

    HOMEPAGE = "https://challenge.isic-archive.com/data/"
    ARCHIVES: ClassVar[ArchivesBySplit]

    def resolve_source(self, manual_dir: Path) -> Path:
        download_missing(_flatten_archives(self._get_archives()), manual_dir)
        return manual_dir

    def _get_archives(self) -> ArchivesBySplit:
        """Returns the archives that this variant needs."""
        return self.ARCHIVES

    def _list_archives(self, source: Path) -> Manifest:
        archives = _flatten_archives(self._get_archives())
        if not any(archive.locate(source) for archive in archives):
            with report_archives(source):
                raise DataError(
                    f"{source} has none of the challenge's archives. Put these there, zipped or extracted:"
                    + format_bullet_list([archive.url for archive in archives])
                )
        manifest = Manifest()
        for split, (images, masks) in self._get_archives().items():
            manifest.splits[split] = manifest.pair_files(images.list_images(source), masks.list_images(source))
        return manifest


class Isic2016(IsicBuilder):
    """ISIC 2016, task 1: the challenge's test set, and a tenth of its training set held out by id."""

    TITLE = "ISIC 2016"
    ARCHIVES = ARCHIVES_2016
    CITATION = "Gutman et al., ISBI 2016. The data is CC0."
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name="official", description="810 / 90 / 379.")]
    OFFICIAL_COUNTS: ClassVar = {"official": {"train": 810, "val": 90, "test": 379}}

    def list_pairs(self, source: Path) -> Manifest:
        manifest = self._list_archives(source)
        manifest.generated_splits = ("val",)
        manifest.splits |= split_by_hash(
            [[pair] for pair in manifest.splits["train"]], held_out=manifest.generated_splits
        )
        return manifest


class Isic2017(IsicBuilder):
    """ISIC 2017, in the challenge's split or in the 7:3 protocol of MCAN's model family."""

    TITLE = "ISIC 2017"
    ARCHIVES = ARCHIVES_2017
    CITATION = "Codella et al., ISBI 2018. The data is CC0."
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name="official", description="The challenge's split."),
        tfds.core.BuilderConfig(name="paper", description="The train and val images, split again 7:3."),
    ]
    OFFICIAL_COUNTS: ClassVar = {
        "official": {"train": 2000, "val": 150, "test": 600},
        "paper": {"train": 1505, "val": 645, "test": 600},
    }

    @property
    def title(self) -> str:
        return f"{self.TITLE} ({PROTOCOL_7_3_LABEL})" if self.variant == "paper" else self.TITLE

    def list_pairs(self, source: Path) -> Manifest:
        manifest = self._list_archives(source)
        if self.variant == "paper":
            apply_7_3_protocol(manifest)
        return manifest


class Isic2018(IsicBuilder):
    """ISIC 2018, task 1, in the challenge's split or the LCAUnet paper's."""

    TITLE = "ISIC 2018"
    ARCHIVES = ARCHIVES_2018
    CITATION = "The ISIC 2018 challenge, task 1. The data is CC0; see ATTRIBUTION.txt in each archive."
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name="official", description="The challenge's split."),
        tfds.core.BuilderConfig(name="paper", description="The LCAUnet paper's split of the training set."),
    ]
    OFFICIAL_COUNTS: ClassVar = {
        "official": {"train": 2594, "val": 100, "test": 1000},
        "paper": {"train": 1815, "val": 259, "test": 520},
    }

    @property
    def title(self) -> str:
        return f"{self.TITLE} (the LCAUnet paper's split)" if self.variant == "paper" else self.TITLE

    def list_pairs(self, source: Path) -> Manifest:
        manifest = self._list_archives(source)
        if self.variant == "paper":
            pairs = manifest.splits["train"]
            manifest.splits = {
                "train": [pair for pair in pairs if pair.id < PAPER_FIRST_VAL_ID],
                "val": [pair for pair in pairs if PAPER_FIRST_VAL_ID <= pair.id < PAPER_FIRST_TEST_ID],
                "test": [pair for pair in pairs if pair.id >= PAPER_FIRST_TEST_ID],
            }
        elif manifest.splits["train"] and not (manifest.splits["val"] and manifest.splits["test"]):
            missing = " or ".join(split for split, pairs in manifest.splits.items() if not pairs)
            manifest.notes.append(f"{source} has no {missing} split of ISIC 2018. {PAPER_SPLIT_HINT}")
        return manifest

    def describe_missing_split(self, split: str) -> str:
        remedy = super().describe_missing_split(split)
        return remedy if self.variant == "paper" or split == "train" else f"{remedy} {PAPER_SPLIT_HINT}"

    def _get_archives(self) -> ArchivesBySplit:
        return {"train": self.ARCHIVES["train"]} if self.variant == "paper" else self.ARCHIVES


def _flatten_archives(archives: ArchivesBySplit) -> list[IsicArchive]:
    return [archive for split in archives.values() for archive in split]
