"""Checks the CPU implementations against the reference ones, or a resumed run against an uninterrupted one."""

import argparse
import contextlib
import logging
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mcan_jax
from benchmarks import inputs
from mcan_jax import ops
from mcan_jax.data.preprocess import preprocess_images
from mcan_jax.models import interface
from mcan_jax.runtime import devices
from mcan_jax.training import planning
from mcan_jax.training.step import TrainStepSpec

OVERRIDES_BY_RECIPE: dict[str, dict[str, Any]] = {"mcan": {}, "mobile_unet": {}, "unet": {"model.width": 8}}
# Rounding can move a value across a ReLU threshold or a pooling tie, where the gradient is discontinuous.
GRADIENT_TOLERANCE = 0.01
GPU_LOSS_TOLERANCE = 0.05  # GPU reductions are nondeterministic. On a CPU, the runs must be identical.


def check_implementations(image_size: int) -> bool:
    """Compares model gradients: reference implementations on the default device, and CPU ones on the CPU."""
    errors = []
    for recipe, overrides in OVERRIDES_BY_RECIPE.items():
        spec = planning.create_step_spec(mcan_jax.get_config(recipe, overrides), steps_per_epoch=1)
        variables = jax.device_get(interface.init_variables(spec.model, seed=0, image_size=image_size))
        expected = _compute_gradients(spec, variables, image_size, platform="reference")
        with jax.default_device(jax.devices("cpu")[0]):
            actual = _compute_gradients(spec, variables, image_size, platform="cpu")
        errors.append(_compute_relative_error(actual, expected))
        print(f"{recipe}: the gradient of the CPU implementations has a relative error of {errors[-1]:.1e}")
    return all(error < GRADIENT_TOLERANCE for error in errors)


def _compute_gradients(spec: TrainStepSpec, variables: interface.Variables, size: int, *, platform: str) -> Any:
    pixels, masks = inputs.make_random_batch((size, size), 4)

    def compute_loss(params: interface.Params, pixels: jax.Array, masks: jax.Array) -> jax.Array:
        keys, images = (
            jax.random.split(jax.random.key(0), len(pixels)),
            preprocess_images(pixels, spec.preprocess),
        )
        outputs, _ = interface.apply_train(spec.model, variables | {"params": params}, images, keys)
        return spec.loss(outputs, spec.loss.compute_targets(masks)).mean()

    with ops.forms_for(platform), jax.default_matmul_precision("highest"):  # Disables TF32 on a GPU.
        grad_fn = devices.jit(jax.grad(compute_loss), fast_compile=True)
        return jax.device_get(grad_fn(variables["params"], pixels, masks.astype(np.float32)))


def check_resuming(image_size: int) -> bool:
    """Trains MCAN twice, and interrupts the second run with SIGINT in its first epoch."""
    overrides = {"data.image_size": image_size, "train.epochs": 2, "train.keep": "last"}
    config = mcan_jax.get_config("mcan:synthetic_small", overrides)
    with tempfile.TemporaryDirectory() as temp_directory:
        uninterrupted = mcan_jax.train(config, Path(temp_directory, "uninterrupted"))
        logging.getLogger("mcan_jax.training.loop").addFilter(_raise_sigint_after_first_step)
        with contextlib.suppress(KeyboardInterrupt):
            mcan_jax.train(config, Path(temp_directory, "resumed"))
            sys.exit("The second run was not interrupted.")
        runs = mcan_jax.train(config, Path(temp_directory, "resumed")), uninterrupted
        weight_error = _compute_relative_error(*(run.load_best_model().variables for run in runs))
        loss_error = _compute_relative_error(*([row["loss"] for row in run.history] for run in runs))
    print(
        f"The resumed run has a relative error of {loss_error:.1e} in loss, and {weight_error:.1e} in weights"
    )
    return weight_error == loss_error == 0 if devices.is_cpu() else loss_error < GPU_LOSS_TOLERANCE


def _raise_sigint_after_first_step(record: logging.LogRecord) -> bool:
    if "first step is done" in record.getMessage():
        signal.raise_signal(signal.SIGINT)
    return True


def _compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns ‖actual − expected‖ / ‖expected‖ over all leaves of two pytrees."""
    actual, expected = (
        np.concatenate(list(map(np.ravel, jax.tree.leaves(tree)))) for tree in (actual, expected)
    )
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main() -> None:
    checks = {"implementations": check_implementations, "resuming": check_resuming}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--size", type=int, default=128, help="the image size (default: 128)")
    arguments = parser.parse_args()
    sys.exit(not checks[arguments.check](arguments.size))


if __name__ == "__main__":
    main()
