"""MCAN and its reusable blocks."""

from mcan_jax.models.mcan.blocks import AEAM, DynamicConv, ISDConv
from mcan_jax.models.mcan.model import MCAN

__all__ = ["AEAM", "MCAN", "DynamicConv", "ISDConv"]
