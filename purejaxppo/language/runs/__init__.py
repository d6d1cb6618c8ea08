"""A tuning run on the disk: its folder, its loop and its report."""
