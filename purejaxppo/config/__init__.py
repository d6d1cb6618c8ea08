"""The settings of a run. Nothing here imports JAX."""

from purejaxppo.config.fields import TRACED_FIELDS, Config, check_field, check_sequences
from purejaxppo.config.mapping import as_config
from purejaxppo.config.networks import CNN, GRU, NETWORKS

__all__ = [
    "CNN",
    "GRU",
    "NETWORKS",
    "TRACED_FIELDS",
    "Config",
    "as_config",
    "check_field",
    "check_sequences",
]
