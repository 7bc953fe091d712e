"""The LCAUnet model."""

from mcan_jax.models.lcaunet.model import LCAUnet

__all__ = ["LCAUnet"]
