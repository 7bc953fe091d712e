"""The execution environment: devices, processes, micro-batches, the memory allocator and caches."""

import time

# `mcan_jax` imports this module first, so a source file with a later mtime may differ from the loaded code.
IMPORTED_AT = time.time()
