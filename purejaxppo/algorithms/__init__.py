"""What turns a rollout into better parameters."""
