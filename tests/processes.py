import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*arguments, **environment):
    """A new Python process that finds the checkout and the tests' helpers."""
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | paths | environment, capture_output=True, text=True, cwd=ROOT)


def python(code, **environment):
    """The words that some code prints."""
    done = run("-c", code, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
