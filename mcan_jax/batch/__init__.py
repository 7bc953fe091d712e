"""Prediction on tables: `BatchPredictor`, which needs no table library, and the Ray job of `--mode=batch`."""
