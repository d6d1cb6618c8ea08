"""Runs and sweeps, kept in folders. Each `purejaxppo` command but `info` is a function here."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
