import time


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
