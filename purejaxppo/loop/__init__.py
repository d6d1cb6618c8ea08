"""The parts of an update that every algorithm shares."""
