"""Runs code in other processes."""

import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

from benchmarks.resident import resident_bytes

ROOT = Path(__file__).parents[2]
LOOPBACK = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
# Collecting garbage takes a third of a process that only imports torch, makes a call and ends.
FEWER_COLLECTIONS = "import atexit, gc; gc.set_threshold(50_000); atexit.register(gc.freeze)\n"


def run(*arguments, **environment):
    """A new Python process that finds the checkout."""
    paths = {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | paths | environment, capture_output=True, text=True, cwd=ROOT)


def python(code, **environment):
    """The words that some code prints."""
    done = run("-c", FEWER_COLLECTIONS + code, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def peak_bytes():
    """This process's peak memory. On Linux `ru_maxrss` starts at the parent's, which would hide any smaller peak."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident_bytes("VmHWM")
