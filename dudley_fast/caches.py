"""Where the tuner's choices and decoded data sets are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    # `Path.home` would raise for a user without a home, as in many containers.
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("DUDLEY_FAST_CACHE") or Path(caches, "dudley_fast"))
