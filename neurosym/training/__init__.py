"""Configured experiments: tasks, one LightningModule for all methods, and prediction from checkpoints."""
