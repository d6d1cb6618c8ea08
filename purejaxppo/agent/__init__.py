"""What acts: the policy, its networks, and its view of observations and actions."""
