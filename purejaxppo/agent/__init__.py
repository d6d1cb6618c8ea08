"""The policy, its networks, its action distributions and its view of observations."""
