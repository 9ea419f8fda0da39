"""Several processes on one checkpoint: how they talk, and who writes what."""
