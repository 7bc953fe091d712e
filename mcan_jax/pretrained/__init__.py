"""The default checkpoint of each pretrained encoder, for config files. `models.encoders` loads them."""
