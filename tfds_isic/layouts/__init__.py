"""Finds the image and mask files of a source, by directory layout, annotation format or path pattern."""
