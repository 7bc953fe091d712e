"""Downloads and prepares the sources that `config.data` names."""

import functools
import importlib.util
import logging
from typing import Any

import tfds_isic
from lesion_io.errors import DataError, UserError
from mcan_jax.data.combined import CombinedDataset
from mcan_jax.data.dataset import Dataset, get_builder_class
from mcan_jax.data.sources import DATASETS, DIRECTORY_DATASETS, parse_sources
from tfds_isic.manifest import ReviewedPairsFn

MISSING_ARRAY_RECORD_MESSAGE = (
    "Training and evaluation require the package array-record, which is built only for Linux and for macOS on "
    "Apple silicon. On Windows, use WSL 2. Prediction and export work without it."
)
FIRST_SOURCE_FIELDS = ("images", "masks", "lesion_value", "groups")  # These do not apply to data.also.
log = logging.getLogger(__name__)


def prepare_dataset(name: str, source: str, image_size: int, *, also: str = "", **fields: Any) -> Dataset:
    """Returns the dataset, prepared first if necessary.

    The arguments are the fields of `config.data`, and `list_reviewed_pairs`, with which a source may be a
    prediction directory.
    """
    if not importlib.util.find_spec("array_record"):
        raise UserError(MISSING_ARRAY_RECORD_MESSAGE)
    if not also:
        return _prepare_source(name, source, image_size, **fields)
    shared_fields = {field: value for field, value in fields.items() if field not in FIRST_SOURCE_FIELDS}

    def prepare_sources(size: int) -> list[Dataset]:
        datasets = [_prepare_source(name, source, size, **fields)]
        for other in parse_sources(also):
            try:
                datasets.append(_prepare_source(other.name, other.path, size, **shared_fields))
            except DataError as error:
                raise DataError(
                    f"{error}\nThis error is in {other.path or other.name}, of data.also. A source that needs "
                    "data.images, data.masks or data.lesion_value must be the first, as data.source."
                ) from None
        return datasets

    return CombinedDataset(prepare_sources, image_size=image_size)


def _prepare_source(
    name: str,
    source: str,
    image_size: int,
    *,
    images: str = "",
    masks: str = "",
    lesion_value: str = "",
    prediction_value: str = "",
    mask_orientation: str = "",
    unannotated: str = "skip",
    list_reviewed_pairs: ReviewedPairsFn | None = None,
    **splitting: Any,
) -> Dataset:
    if (images or masks) and name not in DIRECTORY_DATASETS:
        raise UserError(f"{name} has a layout of its own. For data.images and data.masks, use mcan:folder.")
    create_builder = functools.partial(
        get_builder_class(name),
        config=DATASETS[name][1],
        image_size=image_size,
        splitting=tfds_isic.Splitting(**splitting),
        reading=tfds_isic.Reading(
            images=images,
            masks=masks,
            lesion_value=str(lesion_value),
            mask_orientation=mask_orientation,
            unannotated=unannotated,
        ),
        list_reviewed_pairs=list_reviewed_pairs,
    )
    builder = create_builder(source=source)
    if not source and not builder.is_complete():
        # An official dataset without data.source means all of it, not a subset that was prepared earlier.
        builder = create_builder(source=builder.resolve_source(builder.manual_dir))
    builder.download_and_prepare()
    dataset = Dataset(name, builder, prediction_value=str(prediction_value))
    if model_labeled_ids := dataset.get_model_labeled_ids("all"):
        log.warning(
            "%d of the %d ground-truth masks are a model's untouched output, so scores on them show only "
            "agreement with that model.",
            len(model_labeled_ids),
            dataset.count_examples("all"),
        )
    if not source and builder.official_counts:
        log.info("%s comes from %s", dataset.title, dataset.source)
    return dataset
