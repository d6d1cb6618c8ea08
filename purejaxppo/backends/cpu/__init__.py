"""The built-in MLP's forward and backward pass, and Adam's step, in C++, for the CPU."""
