"""The default checkpoint of the encoder `convnext_tiny` on the Hugging Face hub."""

HUB_NAME = "timm/convnext_tiny.fb_in22k"
HUB_REVISION = "342f2588bb2ea79d793d0712c9be16ec6ae0149a"
