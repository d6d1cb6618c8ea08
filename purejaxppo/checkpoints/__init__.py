"""A config and a `TrainState` in a folder. `docs/formats.md` describes it."""
