"""Near-duplicate detection by perceptual hash, keypoint descriptors and file name."""
