"""What a worker's process needs around the loop: its signals, and its log on stderr."""

import logging
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

from qmigrate.cli.output import note
from qmigrate.runtime.queue.job import log

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def worker_process(*, tracebacks: bool, keep_stdout: bool) -> Iterator[threading.Event]:
    """Gives the event that the first signal sets. A second signal ends the process at once."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        stop.set()

    with ExitStack() as stack:
        for number in _STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, on_signal))
        if keep_stdout:  # what a handler prints must not break the JSON
            stack.enter_context(redirect_stdout(sys.stderr))
        lines = _Lines(tracebacks)
        log.addHandler(lines)
        log.setLevel(logging.INFO)
        log.propagate = False
        stack.callback(log.removeHandler, lines)
        stack.callback(setattr, log, "propagate", True)
        yield stop


class _Lines(logging.Handler):
    def __init__(self, tracebacks: bool) -> None:
        super().__init__()
        self._tracebacks = tracebacks
        self._format = logging.Formatter()

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{self._format.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.getMessage()}"
        if record.exc_info and self._tracebacks:
            text += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        note(text)
