"""The host's side of training, which records, saves and stops between updates."""
