"""The variants of an ablation, from the MCAN and LCAUnet papers or from the user, and their configs."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax.config.building import build_model
from mcan_jax.config.fields import flatten_config
from mcan_jax.config.loading import resolve_config
from mcan_jax.config.origin import get_user_settings
from mcan_jax.config.overrides import Overrides, apply_overrides
from mcan_jax.models.interface import get_variable_shapes

Variants = Mapping[str, Overrides]  # By name. The first is the baseline.
# The `model` flags that each variant disables.
PAPER_VARIANTS: dict[str, dict[str, tuple[str, ...]]] = {
    "mcan": {
        "Base": ("aeam", "inception"),
        "Base + AEAM": ("inception",),
        "Base + ISDConv": ("aeam",),
        "Full": (),
    },
    "lcaunet": {
        "Base": ("edge_encoder", "pgmf"),
        "Base + PGMF": ("edge_encoder",),
        "Base + edge encoder": ("lcaf", "pgmf"),
        "Base + edge encoder + LCAF": ("pgmf",),
        "Full": (),
    },
}


class AblationRun(NamedTuple):
    variant: str
    config: ConfigDict  # Resolved and validated.
    workdir: Path


def get_paper_variants(config: ConfigDict) -> Variants:
    """Returns the variants in the paper of `config.model`, which must be the full model."""
    if config.model.name not in PAPER_VARIANTS:
        raise UserError(
            f"Only {' and '.join(PAPER_VARIANTS)} have an ablation table, not {config.model.name}. Name your "
            "own variants, as in --variant=Base --variant='Dice: train.loss=dice'."
        )
    variants = PAPER_VARIANTS[config.model.name]
    if disabled := [flag for flags in variants.values() for flag in flags if not config.model[flag]]:
        raise UserError(f"An ablation starts from the full model, so leave model.{disabled[0]} true.")
    if config.train.init_from and not config.train.init_partial:
        raise UserError("One model's weights cannot fit every variant. Remove train.init_from.")
    return {name: {f"model.{flag}": False for flag in flags} for name, flags in variants.items()}


def plan_ablation(
    config: ConfigDict, variants: Variants, output_directory: Path, *, seed_count: int
) -> list[AblationRun]:
    """Returns the runs in training order. Each variant's overrides apply to the resolved `config`."""
    if len(variants) < 2:
        raise UserError("An ablation needs two or more variants. One without overrides can be the baseline.")
    directory_names = {name: re.sub(r"\W+", "_", name.lower()) for name in variants}
    name_counts = collections.Counter(directory_names.values())
    if ambiguous := [name for name, each in directory_names.items() if not each or name_counts[each] > 1]:
        raise UserError(
            f"The variants' names must differ in their letters or digits, which name their directories. "
            f"Rename '{ambiguous[-1]}'."
        )
    # The last variant is usually the full model, which needs the most memory and every pretrained encoder.
    configs = {name: _create_variant_config(config, name, variants[name]) for name in reversed(list(variants))}
    return [
        AblationRun(
            name,
            apply_overrides(variant_config, {"seed": seed}),
            output_directory / directory_names[name] / f"seed{seed}",
        )
        for seed in range(config.seed, config.seed + seed_count)
        for name, variant_config in configs.items()
    ]


def _create_variant_config(base_config: ConfigDict, name: str, overrides: Overrides) -> ConfigDict:
    """Applies `overrides`, and removes the settings that refer to the modules that they remove."""
    if "seed" in overrides:
        raise UserError(f"The variant {name} sets seed, but all variants use the same seeds. Set config.seed.")
    try:
        config = apply_overrides(base_config, overrides)
        if config.model.name != base_config.model.name:  # Replacing the model has reset its fields.
            settings, fields = get_user_settings(base_config), flatten_config(config).keys() - overrides.keys()
            shared = {each: settings[each] for each in settings if each.startswith("model.") and each in fields}
            config = apply_overrides(config, shared)
        if "pidinet" in config.pretrained and not config.model.get("edge_encoder", True):
            config.pretrained.pidinet = ""
        config = resolve_config(config)
    except UserError as error:
        raise UserError(f"Variant {name}: {error}") from error
    if (rate_factors := config.train.rate_factors.to_dict()) and config.model != base_config.model:
        modules = get_variable_shapes(build_model(config), image_size=config.data.image_size)["params"]
        with config.unlocked():
            config.train.rate_factors = ConfigDict(
                {module: factor for module, factor in rate_factors.items() if module in modules}
            )
    return config
