"""Running qmigrate as its users do."""

import io
import json
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import psutil
import pytest

from qmigrate.cli.app import main

QMIGRATE = [sys.executable, "-m", "qmigrate"]


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def output(self):
        return self.stdout + self.stderr


def start(*arguments, **options):
    """The command as a process of its own, for tests that signal or race it."""
    command = [*QMIGRATE, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)


def finish(process, code=0):
    """Wait for a process from `start`, and check its exit code unless that is None."""
    stdout, stderr = process.communicate(timeout=240)
    return _checked(Result(process.returncode, stdout, stderr), code)


def run(*arguments, code=0):
    """The command inside this process, which saves its start-up time."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    return _checked(Result(ended.value.code or 0, stdout.getvalue(), stderr.getvalue()), code)


def _checked(result, code):
    assert "Traceback" not in result.stderr, result.output
    assert code is None or result.code == code, f"exit code {result.code}\n{result.output}"
    return result


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def workers_of(process):
    """The worker processes of a running copy or compare."""
    family = psutil.Process(process.pid).children(recursive=True)
    return [each for each in family if "spawn_main" in " ".join(each.cmdline())]
