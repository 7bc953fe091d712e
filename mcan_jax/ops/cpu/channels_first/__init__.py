"""CPU implementations for NCHW arrays, which vectorize along rows, because channels are too few for SIMD."""
