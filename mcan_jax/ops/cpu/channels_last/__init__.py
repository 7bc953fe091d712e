"""CPU implementations for NHWC arrays, which vectorize along the channels."""
