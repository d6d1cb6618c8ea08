import os
import time

# The CPU's older code generator compiles the tests' programs three times as fast.
QUICK_COMPILER = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"


def as_users_have_it():
    """The variables for a process that compiles with XLA's defaults."""
    return os.environ | {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace(QUICK_COMPILER, "")}


def ends(process, status):
    errors = process.communicate(timeout=600)[1]
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return errors


def wait_for(process, condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)
