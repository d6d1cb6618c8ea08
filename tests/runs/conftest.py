import os
import resource
import subprocess
import sys

import pytest


@pytest.fixture
def launch(tmp_path):
    """Starts the command line in a process of its own."""
    processes = []

    def launch(*args, file_size=None, **variables):
        variables |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        process = subprocess.Popen(
            [sys.executable, "-m", "purejaxppo", *map(str, args)],
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        if file_size:  # writes then fail, as on a full disk
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (file_size, file_size))
        processes.append(process)
        return process

    yield launch
    for process in processes:
        process.kill()
