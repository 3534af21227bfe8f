"""The trainer: stages, the training step, checkpoints, resuming and callbacks."""
