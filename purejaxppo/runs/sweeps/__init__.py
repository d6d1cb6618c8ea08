"""Grid and random search over hyperparameters, with several seeds for each setting.

A *setting* gives a value to each varied name, and an *agent* is one seed of one setting. `plan.py`
chooses the settings. `execution.py` groups those that can share a compiled program, and trains
each group in batches, which `batches.py` stores. `ranking.py` and `figure.py` write the results.
"""
