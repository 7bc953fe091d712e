"""Computes logits and masks from images. Validation, evaluation and prediction share this code."""
