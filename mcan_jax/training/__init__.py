"""The training step, the loop around it, and the orchestration of a run."""
