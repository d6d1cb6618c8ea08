"""The kernels, which compute what the plain JAX code does, only faster.

`choice.py` decides which one runs, and `agreement.py` checks it against the JAX code first.
"""
