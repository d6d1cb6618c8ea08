"""The settings of a run. Nothing here imports JAX."""

from purejaxppo.config.fields import TRACED_FIELDS, Config, check_field
from purejaxppo.config.mapping import as_config

__all__ = ["TRACED_FIELDS", "Config", "as_config", "check_field"]
