"""The settings of a run. Nothing here imports JAX."""

from purejaxppo.config.fields import TRACED_FIELDS, Config, check_field, check_sequences
from purejaxppo.config.mapping import as_config
from purejaxppo.config.networks import CNN, GRU, settings_of
from purejaxppo.config.ranges import Range

__all__ = [
    "CNN",
    "GRU",
    "TRACED_FIELDS",
    "Config",
    "Range",
    "as_config",
    "check_field",
    "check_sequences",
    "settings_of",
]
