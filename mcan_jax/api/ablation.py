"""`ablate`: trains each variant of a config with several seeds, and compares them."""

import logging
from pathlib import Path

from ml_collections import ConfigDict

from lesion_io import progress
from lesion_io.errors import UserError
from mcan_jax.api import configs
from mcan_jax.api.comparison import compare
from mcan_jax.api.evaluation import evaluate_run
from mcan_jax.config import loading
from mcan_jax.evaluation.ablation import Variants, get_paper_variants, plan_ablation
from mcan_jax.report.results import ComparisonResult
from mcan_jax.runtime import processes
from mcan_jax.storage.run import Run
from mcan_jax.training.orchestration import load_run_inputs, run_training

log = logging.getLogger(__name__)


@progress.log_to_stderr()
def ablate(
    config: ConfigDict, variants: Variants | None = None, *, seeds: int = 2, output: str | Path | None = None
) -> ComparisonResult | None:
    """Trains and scores variants of a config, and compares them. Calling it again resumes.

    Args:
        config: The config that the variants have in common.
        variants: Each variant's config overrides, by its name. The first is the baseline. The default is the
            table in MCAN's or LCAUnet's paper.
        seeds: The number of runs per variant.
        output: The directory for the runs and the tables.

    Returns:
        The comparison with the baseline variant. With several processes, all but the main one get None.

    Raises:
        UserError: Before any training, if a variant's config is invalid or conflicts with a run in `output`.

    Example:
        >>> mcan_jax.ablate(mcan_jax.get_config("mcan:isic2017", {"train.epochs": 60}))
        >>> mcan_jax.ablate(config, {"AEAM": {}, "CBAM": {"model.skip_block": "my_blocks:CBAM"}})
    """
    if seeds < 1:
        raise UserError(f"seeds must be at least 1, but got {seeds}.")
    config = loading.resolve_config(config)
    output_directory = Path(output or f"{configs.get_default_workdir(config)}-ablation").expanduser()
    variants = get_paper_variants(config) if variants is None else variants
    planned_runs = plan_ablation(config, variants, output_directory, seed_count=seeds)
    for _, variant_config, workdir in planned_runs:  # So that no such error follows hours of training.
        trust = configs.create_trust(variant_config, trust_model_code=False)
        load_run_inputs(variant_config, Run(workdir), trust=trust)
    evaluations: dict[str, list[Path]] = {variant: [] for variant in variants}
    for variant, variant_config, workdir in planned_runs:
        log.info("Variant %s, seed %d", variant, variant_config.seed)
        run = run_training(
            variant_config, workdir, trust=configs.create_trust(variant_config, trust_model_code=False)
        )
        evaluations[variant].append(evaluate_run(run, variant_config).folder)
    return compare(evaluations, output=output_directory) if processes.is_main_process() else None
