"""Loads a config from a recipe or a run directory, and derives its default workdir and trust policy."""

from pathlib import Path

from ml_collections import ConfigDict

from mcan_jax.config import loading
from mcan_jax.config.fields import get_code_references
from mcan_jax.config.overrides import Overrides, apply_overrides
from mcan_jax.storage.run import Run
from mcan_jax.storage.trust import TrustPolicy


def get_config(name: str | Path = "mcan", overrides: Overrides | None = None) -> ConfigDict:
    """Loads a recipe for a dataset, as `--config` and its overrides do.

    Args:
        name: A built-in recipe or a `.py` file, and optionally a dataset after a colon: "mcan:isic2017".
        overrides: Values by dotted name. mcan_jax/config/fields.py documents every field. A field that
            names code, such as `model.name` or `train.loss`, takes your own definition or its "module:name".

    Returns:
        A validated, locked `ml_collections.ConfigDict`: fields can be set, but not added.

    Raises:
        UserError: If a field does not exist, or a value is invalid.

    Example:
        >>> config = mcan_jax.get_config("mcan:folder", {"data.source": "my_data", "train.epochs": 20})
        >>> config.train.epochs
        20
    """
    return loading.load_config(str(name), overrides or {})


def load_run_config(run: Run, overrides: Overrides, *, trust_model_code: bool = False) -> ConfigDict:
    """Returns the run's stored config with `overrides`, resolved. Code that it references must be trusted."""
    config = run.read_config()
    references = [reference for text in overrides.values() for reference in str(text).split(",")]
    trust = TrustPolicy([*references, *run.trusted_code], trust_model_code)
    trust.check_trusted(get_code_references(config), source=run)
    return loading.resolve_config(apply_overrides(config, overrides))


def get_default_workdir(config: ConfigDict, *, without: str | None = None) -> Path:
    """Returns the run directory for `config`. `without` is a config section to omit from its name."""
    return Path("runs", loading.get_run_name(config, excluded_section=without))


def create_trust(config: ConfigDict, trust_model_code: bool) -> TrustPolicy:
    """Returns a policy that trusts the code that `config` references, or all code."""
    return TrustPolicy(get_code_references(config), trust_model_code)
