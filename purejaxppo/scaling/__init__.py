"""Training many agents at once: across devices and hosts, and as a population."""
