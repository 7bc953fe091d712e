"""The array operations that the models are built from.

Each has a reference implementation, which runs by default and supports every JAX transformation. Most also
have a faster CPU implementation under `cpu/`, which `forms_for("cpu")` selects.

`channels_first` has the operations for NCHW arrays, which MCAN uses, and `channels_last` those for NHWC arrays.
"""

from mcan_jax.ops.common import gelu, log_softmax, softmax, standardise
from mcan_jax.ops.dispatch import barrier, replaced
from mcan_jax.ops.platform_context import forms_for
from mcan_jax.ops.reductions import NORM_EPSILON

__all__ = ["NORM_EPSILON", "barrier", "forms_for", "gelu", "log_softmax", "replaced", "softmax", "standardise"]
