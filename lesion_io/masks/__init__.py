"""Mask decoding, inference of the values that mean lesion, and binary mask utilities."""
