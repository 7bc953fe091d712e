"""Prepared datasets, and the input pipeline that turns their examples into model inputs."""
