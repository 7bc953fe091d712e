"""CPU implementations of the operations. The reference implementations in `ops` document their semantics.

They use optimization barriers extensively. A barrier makes XLA materialize an array and its gradient, instead
of recomputing them inside each fused consumer.
"""
