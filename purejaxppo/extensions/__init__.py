"""The contract that changes an update from outside, and the built-in parts written on it."""
