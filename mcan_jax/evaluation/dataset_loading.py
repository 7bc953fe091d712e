"""Loads `config.data` for the layers above the prediction store, so a source can be a prediction directory."""

from ml_collections import ConfigDict

from mcan_jax.data.dataset import Dataset
from mcan_jax.data.loading import prepare_dataset
from mcan_jax.prediction_store.reviewed_pairs import list_reviewed_pairs


def load_dataset(data_config: ConfigDict, *, image_size: int | None = None) -> Dataset:
    """Returns the prepared dataset. `image_size` overrides the config's, and does not affect example order."""
    fields = data_config.to_dict() | {"image_size": image_size or data_config.image_size}
    return prepare_dataset(**fields, list_reviewed_pairs=list_reviewed_pairs)
