"""Converts what earlier releases stored to the current formats, as it is read.

Every migration is here. Prepared datasets need none: `tfds_isic` decides whether one can be reused.
"""
