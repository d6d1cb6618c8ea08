"""What takes the gradient steps."""
