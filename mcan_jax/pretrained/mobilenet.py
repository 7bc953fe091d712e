"""The default checkpoint of `pretrained.mobilenet` on the Hugging Face hub."""

HUB_NAME = "timm/mobilenetv3_large_100.ra_in1k"
HUB_REVISION = "96f46a1c52932f27492dff66c72378eb99b443a7"
