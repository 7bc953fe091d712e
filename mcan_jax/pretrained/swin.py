"""The default checkpoint of `pretrained.swin` on the Hugging Face hub."""

HUB_NAME = "timm/swin_tiny_patch4_window7_224.ms_in1k"
HUB_REVISION = "4cc3a7275b50b53a7bec45f32c236ebe64227cff"
