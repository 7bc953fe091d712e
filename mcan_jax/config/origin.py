"""Tracks a config's recipe, to distinguish the user's settings from the recipe's, also after loading."""

import copy
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from mcan_jax.config.fields import flatten_config


class ConfigOrigin(NamedTuple):
    """Where a config's values come from. All keys are dotted field names."""

    recipe: str  # The stem of the config file.
    recipe_values: dict[str, Any]
    overridden_fields: tuple[str, ...]
    derived_defaults: dict[str, Any]  # Defaults that depend on the user's settings, as for fine-tuning.


class LoadedConfig(ConfigDict):
    """A config whose origin survives copying and pickling. The origin is not a field, so it is not stored."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "origin", state.get("origin"))


def get_origin(config: ConfigDict) -> ConfigOrigin:
    """Returns the origin. A config that was not loaded from a file counts as its own recipe."""
    return vars(config).get("origin") or ConfigOrigin(config.model.name, flatten_config(config), (), {})


def with_origin(config: ConfigDict, origin: ConfigOrigin) -> ConfigDict:
    """Returns a locked copy of `config` with `origin` attached."""
    loaded = LoadedConfig(copy.deepcopy(config)).lock()
    vars(loaded)["origin"] = origin
    return loaded


def get_user_settings(config: ConfigDict) -> dict[str, Any]:
    """Returns the fields that the user has overridden or assigned, with their values."""
    origin = get_origin(config)
    defaults = origin.recipe_values | origin.derived_defaults
    return {
        field: value
        for field, value in flatten_config(config).items()
        if field in origin.overridden_fields or value != defaults.get(field, value)
    }
