"""A Triton kernel for NVIDIA GPUs, which takes all of an update's gradient steps in one launch."""
