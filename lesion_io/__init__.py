"""Reading and writing of images, masks, annotations and tables. It imports neither JAX nor TFDS."""
