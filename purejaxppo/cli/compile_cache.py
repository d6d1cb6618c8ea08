"""JAX's cache of compiled programs, which the command line turns on."""

import re
import warnings
from pathlib import Path
from typing import Any

import jax

from purejaxppo.util.storage import cache_folder

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


def use_compile_cache() -> None:
    if jax.config.jax_compilation_cache_dir:  # the user's own choice
        return
    folder = cache_folder() / "programs"
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    _mend_on_warning(folder)


def _mend_on_warning(folder: Path) -> None:
    """JAX never replaces an entry that a kill or a full disk cut short. It only warns of it."""
    show = warnings.showwarning

    def mend_or_show(message: Any, *details: Any, **options: Any) -> None:
        if unreadable := _UNREADABLE.match(str(message)):
            for entry in folder.glob(f"{unreadable[1]}-*"):
                entry.unlink(missing_ok=True)
        else:
            show(message, *details, **options)

    warnings.showwarning = mend_or_show
