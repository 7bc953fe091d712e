"""Random augmentation of training images and their masks, on the device."""
