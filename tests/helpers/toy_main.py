"""The command line with a model that compiles quickly, for tests that start many processes."""

import os
import signal
import sys

import flax.linen as nn

from mcan_jax import cli
from mcan_jax.data import batches
from mcan_jax.models import registry
from mcan_jax.models.interface import identity_probe
from mcan_jax.models.mcan import MCAN


class ToyModel(MCAN):
    @nn.compact
    def __call__(self, images, *, train, keys=None, probe=identity_probe):
        hidden = probe("Trunk", nn.tanh(nn.Dense(4, name="trunk")(images)), -1)
        return {"mask": nn.Dense(1, name="head")(hidden)[..., 0]}


def signal_at_step(signal_step):
    """Returns a replacement for `iterate_training_batches` that raises SIGTERM at `signal_step`."""
    iterate_training_batches = batches.iterate_training_batches

    def iterate_with_signal(*arguments, steps):
        for step, batch in zip(steps, iterate_training_batches(*arguments, steps=steps), strict=True):
            if step == signal_step:
                signal.raise_signal(signal.SIGTERM)
            yield batch

    return iterate_with_signal


if __name__ == "__main__":
    registry.MODELS["mcan"] = "__main__:ToyModel"
    if "--process=1" in sys.argv and "TOY_SIGNAL_STEP" in os.environ:
        batches.iterate_training_batches = signal_at_step(int(os.environ["TOY_SIGNAL_STEP"]))
    cli.main()
