"""Commands as processes of their own, with no Hub."""

import contextlib
import os
import subprocess
import sys


@contextlib.contextmanager
def start_processes(*first_arguments, **usual_variables):
    """Yields a function that starts Python. Whatever it started is killed after the block."""
    processes = []

    def start(*arguments, **variables):
        command = [sys.executable, *first_arguments, *map(str, arguments)]
        environment = os.environ | variables | usual_variables | {"HF_HUB_OFFLINE": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, env=environment, text=True, **pipes))
        return processes[-1]

    try:
        yield start
    finally:
        for process in processes:
            process.kill()


def finish(process, status=0):
    output, _ = process.communicate(timeout=900)
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output
