"""`prepare`: downloads, checks and stores a config's data."""

import os
from pathlib import Path

from ml_collections import ConfigDict

from lesion_io import progress
from mcan_jax.config import loading
from mcan_jax.data.preparation import PreparationResult, inspect_dataset
from mcan_jax.evaluation.dataset_loading import load_dataset


@progress.log_to_stderr()
def prepare(config: ConfigDict, *, output: str | os.PathLike[str] | None = None) -> PreparationResult:
    """Downloads, checks and stores a config's data. `train` and `evaluate` do this when necessary.

    Args:
        config: From `get_config`.
        output: The directory for the id lists train.txt, val.txt and test.txt. A fold's lists go into a
            subdirectory, such as fold2. The default is `splits`, in the prepared dataset.

    Returns:
        The prepared dataset's `folder`, its `counts` and `ids` by split, the `ids_folder` with the id lists,
        and any `duplicates` across splits.

    Raises:
        DataError: Lists every file that cannot be used.

    Example:
        >>> mcan_jax.prepare(mcan_jax.get_config("mcan:synthetic_small")).counts
        {'train': 96, 'val': 10, 'test': 20}
    """
    config = loading.resolve_config(config)
    return inspect_dataset(
        load_dataset(config.data),
        Path(output).expanduser() if output else None,
        fold=config.data.fold,
        batch_size=config.train.batch_size,
    )
