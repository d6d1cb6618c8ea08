"""Checkpoints: a config and a `TrainState` in a folder. `docs/formats.md` gives the format."""
