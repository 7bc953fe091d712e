"""Geometry of binary masks: components, region properties, polygons, rasterization, crops and overlays."""
