"""`train`: trains or resumes a run."""

from pathlib import Path

from ml_collections import ConfigDict

from lesion_io import progress
from lesion_io.errors import UserError
from mcan_jax.api import configs
from mcan_jax.config import loading
from mcan_jax.storage.run import Run
from mcan_jax.training.orchestration import run_training


@progress.log_to_stderr()
def train(
    config: ConfigDict | None = None, workdir: str | Path | None = None, *, trust_model_code: bool = False
) -> Run:
    """Trains a model, or resumes from the latest checkpoint in `workdir`. The test split selects nothing.

    Args:
        config: From `get_config`. If it is None, the run in `workdir` resumes with its stored config.
        workdir: The run directory. The default is under `runs/`, and named after the config.
        trust_model_code: Whether to import code that only a stored run or model references.

    Returns:
        The run. Its `history` has one dict per epoch. `evaluate`, `export` and `load` accept it as a model,
        and use the checkpoint that `train.keep` selects.

    Raises:
        UserError: If `workdir` contains a run with another config, other data or edited code, for example.
        DataError: If the data cannot be prepared.

    Example:
        >>> run = mcan_jax.train(mcan_jax.get_config("mcan:synthetic"), workdir="runs/demo")
        >>> run.history[-1]["epoch"]
        6
    """
    if config is not None:
        config = loading.resolve_config(config)
    elif workdir:
        config = configs.load_run_config(Run(Path(workdir).expanduser()), {}, trust_model_code=trust_model_code)
    else:
        raise UserError("Pass a config, or the workdir of a run to resume.")
    run_directory = Path(workdir or configs.get_default_workdir(config)).expanduser()
    return run_training(config, run_directory, trust=configs.create_trust(config, trust_model_code))
