"""Readers that rasterize COCO, labelme and YOLO annotations into binary masks."""
