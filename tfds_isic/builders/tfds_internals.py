"""Every override and patch of a private TFDS name. Review this module when the TFDS version bound changes."""

import abc
import contextlib
import functools
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import tensorflow_datasets as tfds
from tensorflow_datasets.core import shuffle
from tensorflow_datasets.core.utils import tqdm_utils

MAX_BYTES_IN_MEMORY = 2**27
BUCKET_COUNT = 100  # TFDS creates 1,000 per split, which takes longer than preparing a small dataset.
KeyedExamples = Iterator[tuple[str, dict[str, Any]]]


class TfdsBuilderAdapter(tfds.core.GeneratorBasedBuilder):
    """A TFDS builder whose config is chosen at run time, and whose hooks have public names."""

    def load_config(self, config: tfds.core.BuilderConfig, **options: Any) -> None:
        """Initializes the builder, or initializes it again, with `config` and DatasetBuilder's `options`."""
        self._selected_config = config
        self.__dict__.pop("info", None)
        super().__init__(**options)

    @abc.abstractmethod
    def create_dataset_info(self) -> tfds.core.DatasetInfo: ...

    @abc.abstractmethod
    def generate_splits(self) -> dict[str, KeyedExamples]: ...

    @functools.cached_property
    def info(self) -> tfds.core.DatasetInfo:
        # TFDS's own lru_cache cannot be cleared for one builder when its config changes.
        return self._info()

    @override
    def _create_builder_config(self, *_: Any, **__: Any) -> tfds.core.BuilderConfig:
        return self._selected_config

    @override
    def _info(self) -> tfds.core.DatasetInfo:
        return self.create_dataset_info()

    @override
    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, KeyedExamples]:
        return {split: self._generate_examples(examples) for split, examples in self.generate_splits().items()}

    @override
    def _generate_examples(self, examples: KeyedExamples) -> KeyedExamples:
        yield from examples

    @override
    def _as_dataset(self, split: str, decoders: Any = None, **options: Any) -> Any:
        """Lets tfds.load read ArrayRecord, so that one prepared dataset works with and without TensorFlow."""
        if self.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
            return super()._as_dataset(split, decoders, **options)
        import tensorflow as tf

        records = self.as_data_source(split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES)
        dataset = tf.data.Dataset.from_generator(lambda: records, output_signature=tf.TensorSpec((), tf.string))
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(records)))
        return dataset.map(functools.partial(self.info.features.deserialize_example, decoders=decoders))

    @override
    def _log_download_bytes(self) -> None:
        """Prints nothing, since standard output is reserved for results."""

    @override
    def _log_download_done(self) -> None:
        """Prints nothing, since standard output is reserved for results."""


class _PickleBucket:
    """Replaces shuffle._Bucket, which imports TensorFlow to spill one key range of a split to disk."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self._path, self._record_count = Path(path), 0

    def __len__(self) -> int:
        return self._record_count

    def add(self, key: int, record: bytes) -> None:
        with self._path.open("ab") as file:
            pickle.dump((key, record), file)
        self._record_count += 1

    def read_values(self) -> list[tuple[int, bytes]]:
        if not self._record_count:
            return []
        with self._path.open("rb") as file:
            return [pickle.load(file) for _ in range(self._record_count)]

    def del_file(self) -> None:
        self._path.unlink(missing_ok=True)


@contextlib.contextmanager
def patch_for_preparation() -> Iterator[None]:
    """Makes TFDS shuffle without TensorFlow, and hides its progress bars, which have no total."""
    patches = {
        (shuffle, "_Bucket"): _PickleBucket,
        (shuffle, "BUCKETS_NUMBER"): BUCKET_COUNT,
        (shuffle, "MAX_MEM_BUFFER_SIZE"): MAX_BYTES_IN_MEMORY,
        (tqdm_utils, "_active"): False,
    }
    with contextlib.ExitStack() as stack:
        for (module, name), value in patches.items():
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
