"""Encoder backbones, and the loaders of their pretrained weights."""
