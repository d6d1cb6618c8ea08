"""Grid and random search over settings, times seeds, in a folder."""
