"""Presentation of evaluations and comparisons: text, HTML, tables and figures."""
