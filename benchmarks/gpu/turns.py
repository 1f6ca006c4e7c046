"""Processes that prepare side by side, and are then timed one at a time. They report in lines of JSON."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile

PATIENCE = 60
"""Seconds for a worker's turn. A kernel that hangs ends its own worker, and not the run."""


class Worker:
    def __init__(self, command, **settings):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=os.environ | settings, text=True, **pipes)
        self.lines = (json.loads(line) for line in self.process.stdout if line.startswith("{"))
        self.rows = []

    def read_until(self, word):
        self.rows += takewhile(lambda row: word not in row, self.lines)


def take_turns(workers):
    """Collect every worker's rows, and say whether all ran to the end."""
    for worker in workers:
        worker.read_until("ready")
    for worker in workers:
        with suppress(BrokenPipeError):
            os.write(worker.process.stdin.fileno(), b"\n")
        worker.read_until("done")
    for worker in workers:
        worker.process.stdin.close()
    return {worker.process.wait() for worker in workers} == {0}


# What a worker calls.


def send(**fields):
    print(json.dumps(fields), flush=True)


def wait_for_the_gpu():
    import torch

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    signal.alarm(0)
    send(ready=True)
    sys.stdin.readline()
    signal.alarm(PATIENCE)


def finish():
    """A process that left the GPU now would disturb the next one's timing."""
    signal.alarm(0)
    send(done=True)
    sys.stdin.read()
