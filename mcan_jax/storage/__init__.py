"""Run directories, checkpoints and model files, and the migrations of every stored format."""
