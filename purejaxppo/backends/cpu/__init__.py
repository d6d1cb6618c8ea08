"""The CPU kernel: a PPO update, or the built-in networks' passes and Adam, in C++."""
