"""The settings of a run. Start at `fields.py`. Nothing in this package imports JAX."""

from purejaxppo.config.algorithms import A3C, REINFORCE, TRPO, NStep, PPOPenalty, QLearning
from purejaxppo.config.extensions import AdaptiveKL
from purejaxppo.config.fields import (
    Config,
    built_in_name,
    check_field,
    check_has_effect,
    check_sequences,
    part_settings,
    traced_checks,
    traced_values,
)
from purejaxppo.config.mapping import as_config
from purejaxppo.config.networks import CNN, GRU, IMPALA, LSTM, Transformer
from purejaxppo.config.players import PastSelves
from purejaxppo.config.ranges import Range, Scale
