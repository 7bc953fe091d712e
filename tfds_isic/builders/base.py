"""The base class of all builders. A subclass only has to list its image and mask pairs."""

import abc
import dataclasses
import errno
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, ClassVar

import filelock
import tensorflow_datasets as tfds

from lesion_io.errors import AmbiguousMasksError, DataError, format_bullet_list
from lesion_io.file_listing import SourceFile
from tfds_isic import prepared_datasets, signatures
from tfds_isic.builders import tfds_internals
from tfds_isic.builders.examples import ExampleGenerator, create_features
from tfds_isic.builders.tfds_internals import KeyedExamples
from tfds_isic.image_reader import ImageReader
from tfds_isic.manifest import SPLITS, Manifest, PairsBySplit, ReviewedPairsFn
from tfds_isic.metadata import patients
from tfds_isic.prepared_datasets import PreparedDataset, Reading
from tfds_isic.splitting import Splitting

DEFAULT_IMAGE_SIZE = 256
DEFAULT_FILE_FORMAT = "array_record"  # It does not need TensorFlow.
log = logging.getLogger(__name__)


class LesionBuilder(tfds_internals.TfdsBuilderAdapter):
    """Skin images with lesion masks, in `train`, `val` and `test` splits.

    Args:
        source: The directory of the files. Defaults to the last one prepared, or else to `resolve_source`.
        image_size: The height and width that images are resized to. Defaults to the last one prepared, or 256.
        splitting: The cross-validation fold, and the groups that a generated split keeps together.
        reading: The options for reading the source. Without `source`, defaults to the last ones used.
        list_reviewed_pairs: Lists the reviewed images and masks, if `source` is a prediction directory.
    """

    VERSION = tfds.core.Version("1.0.0")
    TITLE: ClassVar[str]
    CITATION: ClassVar[str | None] = None
    HOMEPAGE: ClassVar[str | None] = None
    OFFICIAL_COUNTS: ClassVar[dict[str, dict[str, int]]] = {}  # The published split sizes of each variant.
    ACCEPTS_ANY_FORMAT: ClassVar[bool] = False  # Whether a source may have DICOM or EXIF-rotated images.
    HAS_MODEL_LABELED_TRAIN_MASKS: ClassVar[bool] = False

    def __init__(
        self,
        *,
        source: str | Path | None = None,
        image_size: int | None = None,
        splitting: Splitting | None = None,
        reading: Reading | None = None,
        list_reviewed_pairs: ReviewedPairsFn | None = None,
        config: str | tfds.core.BuilderConfig | None = None,
        file_format: str | tfds.core.FileFormat | None = None,
        data_dir: str | Path | None = None,
        version: str | None = None,
    ) -> None:
        self.variant, self.splitting = self._parse_variant(config), splitting or Splitting()
        self._root = Path(data_dir or tfds.core.constants.DATA_DIR).expanduser()
        latest = next(iter(self._find_existing().values()), None)
        self.image_size = image_size or (latest.image_size if latest else DEFAULT_IMAGE_SIZE)
        self.reading = reading or (latest.reading if latest and not source else Reading())
        self._list_reviewed_pairs = list_reviewed_pairs
        self._file_format = tfds.core.FileFormat(file_format or DEFAULT_FILE_FORMAT).value
        self._manifest: Manifest | None = None
        self._images_by_id: dict[str, list[SourceFile]] = {}
        self._source_signature = ""
        prepared = None
        if source:
            prepared = self._scan_source(Path(source).expanduser().resolve())
        elif latest:
            prepared = self._scan_previous_source(latest.source)
        self._select_prepared(prepared, version=version)

    @abc.abstractmethod
    def list_pairs(self, source: Path) -> Manifest:
        """Returns the image and mask pairs in `source`, without reading them."""

    def resolve_source(self, manual_dir: Path) -> Path:
        """Returns the source to use if none is given, or raises a DataError that says how to get one."""
        raise DataError(f"Set the `source` of {self.name} to the directory that contains the data.")

    @property
    def title(self) -> str:
        """The label of results on this dataset."""
        return self.TITLE

    @property
    def official_counts(self) -> dict[str, int]:
        return self.OFFICIAL_COUNTS.get(self.variant, {})

    @property
    def manual_dir(self) -> Path:
        return self._root / "downloads" / "manual"

    def describe_missing_split(self, split: str) -> str:
        """Returns the remedy for a `split` that has no examples."""
        return (
            f"Add that split's images and masks to {self.prepared.source if self.prepared else 'the source'}."
        )

    def find_image_files(self, id: str) -> list[SourceFile]:
        """Returns the source's images with this `id`, or none if the source no longer exists."""
        return self._images_by_id.get(id, [])

    def is_complete(self) -> bool:
        """Returns whether a source or prepared dataset exists, and has every published image."""
        if self._manifest:
            counts = {split: len(pairs) for split, pairs in self._manifest.splits.items()}
        else:
            counts = {split: info.num_examples for split, info in self.info.splits.items()}
        return bool(counts) and all(
            counts.get(split, 0) >= count for split, count in self.official_counts.items()
        )

    def download_and_prepare(
        self, *, download_config: Any = None, file_format: Any = None, **options: Any
    ) -> None:
        """Prepares the source, unless a dataset with the same content exists. May change `data_dir`."""
        source = download_config and download_config.manual_dir
        if not source and not self.prepared:
            source = self.resolve_source(self.manual_dir)
        # TFDS passes these only here, and they determine the prepared dataset's name.
        if overrides := {
            name: value for name, value in {"source": source, "file_format": file_format}.items() if value
        }:
            self.__setstate__(self.__getstate__() | overrides)
        for note in self._manifest.notes if self._manifest else ():
            log.warning(note)
        if self.info.splits and not (download_config and download_config.download_mode.overwrite_dataset):
            super().download_and_prepare(download_config=download_config, **options)
            self._save_record()
            return
        dataset_dir = self._root / self.name
        dataset_dir.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(dataset_dir / ".lock"):  # Concurrent runs prepare the data once.
            for directory in dataset_dir.glob("*/incomplete.*"):
                log.info("Removing %s, which an interrupted preparation left behind.", directory)
                shutil.rmtree(directory, ignore_errors=True)
            if not self.info.splits and self.is_prepared():
                self.info.read_from_directory(self.data_dir)
            else:
                self._prepare(download_config=download_config, **options)
            self._save_record()

    def create_dataset_info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"{self.TITLE}: skin images with lesion masks.",
            features=create_features(self.image_size),
            supervised_keys=("image", "mask"),
            homepage=self.HOMEPAGE,
            citation=self.CITATION,
            metadata=tfds.core.MetadataDict(),
        )

    def generate_splits(self) -> dict[str, KeyedExamples]:
        return self._generator.generate_splits(self.info.metadata)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "source": self.prepared.source if self.prepared and self._manifest else None,
            "image_size": self.image_size,
            "splitting": self.splitting,
            "reading": self.reading,
            "list_reviewed_pairs": self._list_reviewed_pairs,
            "config": self.variant,
            "file_format": self._file_format,
            "data_dir": self._root,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = type(self)(**state).__dict__

    @classmethod
    def _parse_variant(cls, config: str | tfds.core.BuilderConfig | None) -> str:
        name = getattr(config, "name", config) or cls.BUILDER_CONFIGS[0].name
        if name not in cls.builder_configs:
            raise DataError(
                f"{cls.TITLE} has no variant '{name}'. Choose from: {', '.join(cls.builder_configs)}."
            )
        return str(name)

    def _find_existing(self) -> dict[Path, PreparedDataset]:
        return prepared_datasets.find_prepared_datasets(
            self._root / self.name, variant=self.variant, version=str(self.VERSION)
        )

    def _create_record(self, source: str, name_hash: str) -> PreparedDataset:
        return PreparedDataset(
            source, name_hash, self.image_size, self._file_format, self.splitting.label, self.reading
        )

    def _save_record(self) -> None:
        assert self.prepared
        prepared_datasets.save_record(
            Path(self.data_dir), self.prepared, source_signature=self._source_signature
        )

    def _select_prepared(self, prepared: PreparedDataset | None, *, version: str | None = None) -> None:
        """Points the builder at `prepared`. Each has its own builder config, and thus its own directory."""
        self.prepared = prepared
        name = prepared.get_config_name(self.variant) if prepared else self.variant
        config = dataclasses.replace(self.builder_configs[self.variant], name=name)
        self.load_config(config, data_dir=self._root, version=version, file_format=self._file_format)

    def _scan_source(self, source: Path) -> PreparedDataset:
        """Lists the files in `source`, and returns the record of the dataset that they give."""
        if not source.is_dir():
            raise DataError(f"The source of {self.TITLE}, {source}, is not a directory. Check the path.")
        manifest = self.list_pairs(source)
        splitting = self.splitting if self._should_regenerate_splits(manifest) else None
        self._groups = patients.resolve_groups(manifest, self.splitting, regenerates_splits=bool(splitting))
        signature = signatures.compute_source_signature(manifest, self.reading, splitting, self._groups)
        self._manifest, self._source_signature = manifest, signature
        self._images_by_id = {}
        for pair in manifest.pairs:
            self._images_by_id.setdefault(pair.id, []).append(pair.image)

        prepared = self._create_record(str(source), signature)
        for directory, existing in self._find_existing().items():
            is_compatible = existing.has_same_options(prepared)
            if is_compatible and signature in prepared_datasets.read_source_signatures(directory):
                return self._create_record(str(source), existing.name_hash)
        directory = self._root / self.name / prepared.get_config_name(self.variant) / str(self.VERSION)
        if directory.exists() and self._is_stale(prepared_datasets.read_contents(directory)[1]):
            return self._create_record(str(source), signatures.compute_short_hash(signature))
        return prepared

    def _scan_previous_source(self, source: str) -> PreparedDataset | None:
        """Scans the last source again. If its files are gone, falls back to a dataset prepared from it."""
        try:
            return self._scan_source(Path(source))
        except DataError as error:
            # A record does not say which groups table was used, and ambiguous masks are not missing ones.
            if self.splitting.groups or isinstance(error, AmbiguousMasksError):
                raise
            cause = str(error).partition("\n")[0]
        expected = self._create_record(source, "")
        for existing in self._find_existing().values():
            if existing.source == source and existing.has_same_options(expected):
                log.warning("Using the dataset last prepared from %s, which cannot be read: %s", source, cause)
                return existing
        return None

    def _should_regenerate_splits(self, manifest: Manifest) -> bool:
        """Returns whether splits are generated again to keep groups together. Official splits never are."""
        has_groups = self.splitting.groups or self.splitting.group_duplicates
        return bool(
            self.splitting.folds or (has_groups and manifest.generated_splits and not self.official_counts)
        )

    def _is_stale(self, metadata: dict[str, Any]) -> bool:
        """Returns whether the dataset with this `metadata` may have decoded the source's files differently."""
        assert self._manifest
        if "reader_version" in metadata:
            return bool(metadata["reader_version"] != signatures.READER_VERSION)
        is_from_0_3_0 = "model_made" in metadata  # Older releases stored neither key.
        return not is_from_0_3_0 or (
            self.ACCEPTS_ANY_FORMAT and signatures.has_dicom_or_ambiguous_orientation(self._manifest)
        )

    def _prepare(self, **options: Any) -> None:
        """Writes the examples, or selects an existing dataset that has the same ones."""
        assert self.prepared
        if not self._manifest:
            raise DataError(f"{self.prepared.source} no longer contains {self.TITLE}. Set data.source.")
        # Next to the data, since the system's temporary directory may be in memory.
        cache_options = {"max_size": tfds_internals.MAX_BYTES_IN_MEMORY, "dir": self._root / self.name}
        with tempfile.SpooledTemporaryFile(**cache_options) as cache_file:  # type: ignore[call-overload]
            self._generator = self._create_generator(self._manifest, ImageReader(self.image_size, cache_file))
            if not self.info.splits and (identical := self._find_identical(self._generator)):
                self._select_prepared(dataclasses.replace(identical, source=self.prepared.source))
                return
            for directory, existing in self._find_existing().items():
                if existing.source == self.prepared.source and existing.has_same_options(self.prepared):
                    log.info(
                        "%s was prepared from older files. Delete it if no run needs it.", directory.parent
                    )
            log.info("Preparing %s at %d×%d.", self.title, self.image_size, self.image_size)
            try:
                with tfds_internals.patch_for_preparation():
                    super().download_and_prepare(**options)
            except RuntimeError as error:  # ArrayRecord raises no other type.
                if os.strerror(errno.ENOSPC) not in str(error):
                    raise
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._root)) from None
        log.info("Prepared in %s", self.data_dir)

    def _create_generator(self, manifest: Manifest, reader: ImageReader) -> ExampleGenerator:
        assert self.prepared
        splits: PairsBySplit = manifest.splits
        if self._should_regenerate_splits(manifest):
            splits = self.splitting.generate_splits(manifest, self._groups, reader)
        splits = {split: splits[split] for split in SPLITS if splits.get(split)}
        unpaired = manifest.unpaired
        if self.official_counts and unpaired and splits:  # Every result states an official dataset's count.
            log.warning("Skipping %d unpaired files:%s", len(unpaired), format_bullet_list(unpaired))
            unpaired = []
        reading = (
            dataclasses.replace(self.reading, lesion_value="") if manifest.has_annotations else self.reading
        )
        generator = ExampleGenerator(splits, reader, reading, ambiguous=manifest.ambiguous, unpaired=unpaired)
        generator.raise_for_errors()
        if not splits:
            raise DataError(f"{self.prepared.source} has no images with masks. Check the path.")
        return generator

    def _find_identical(self, generator: ExampleGenerator) -> PreparedDataset | None:
        """Returns a dataset with the same content, as after a chmod, which changes only stat signatures."""
        assert self.prepared
        counts, digest = {split: len(pairs) for split, pairs in generator.splits.items()}, ""
        for directory, existing in self._find_existing().items():
            existing_counts, metadata = prepared_datasets.read_contents(directory)
            if existing.has_same_options(self.prepared) and existing_counts == counts:
                digest = digest or signatures.compute_content_digest(generator.splits, generator.reading)
                if metadata.get("digest") == digest and not self._is_stale(metadata):
                    return existing
        return None
