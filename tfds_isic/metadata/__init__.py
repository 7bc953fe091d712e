"""Readers of per-image tables: patient ids, diagnoses and the columns that results are grouped by."""
