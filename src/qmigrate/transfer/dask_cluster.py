"""Running a pass's tasks on a Dask cluster."""

# Much of Dask's client has no annotations.
# mypy: disable-error-code="no-untyped-call"

import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from importlib.metadata import version

from qmigrate.errors import QmigrateError, Unreachable, UsageError
from qmigrate.transfer.dispatch import as_finished
from qmigrate.transfer.tasks import Outcome, Task

try:
    from distributed import Client, KilledWorker
    from distributed.comm.addressing import parse_address, parse_host_port
except ImportError:
    raise UsageError("--scheduler needs the dask extra: pip install 'qmigrate[dask]'") from None

from qmigrate.transfer.dask_task import RELEASE, Sealed, qmigrate_slice

WORKER_SECONDS = 60  # an adaptive cluster may have none for a while
_CONNECT_SECONDS = 5


def count_threads(address: str) -> int:
    """Also checks the cluster, so that a command can fail before it has changed anything."""
    with _client(address) as client:
        _require_workers(client)
        releases = client.run(version, "qmigrate", on_error="return")
        if unfit := sorted(worker for worker, found in releases.items() if found != RELEASE):
            raise UsageError(f"Install qmigrate {RELEASE} on the Dask worker {unfit[0]}.")
        return int(sum(client.nthreads().values())) or 1


def run_on_dask(
    address: str, tasks: list[Task], at_once: int, target_url: str | None
) -> Iterator[tuple[Task, list[Outcome]]]:
    """Closing the client cancels whatever is unfinished."""
    with _client(address) as client:
        executor = client.get_executor(pure=False)
        for task, result in as_finished(
            lambda task: executor.submit(qmigrate_slice, Sealed.of(task, target_url)),
            tasks,
            at_once,
            lambda: _require_workers(client),
        ):
            if isinstance(result, QmigrateError):
                raise result
            yield task, result


def _require_workers(client: Client) -> None:
    try:
        client.wait_for_workers(1, WORKER_SECONDS)
    except TimeoutError:
        raise Unreachable(
            f"The Dask cluster has had no worker for {WORKER_SECONDS} s. Start some, and run the "
            "command again."
        ) from None


@contextmanager
def _client(address: str) -> Iterator[Client]:
    _require_address(address)
    # These log tracebacks for what is reported below. Dask gives some a level of their own.
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in ("distributed", "tornado", "asyncio"):
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    warnings.filterwarnings("ignore", module=r"distributed\.")
    try:
        with Client(address, timeout=_CONNECT_SECONDS, set_as_default=False) as client:
            yield client
    except QmigrateError:
        raise
    except KilledWorker:
        raise QmigrateError(
            "Several Dask workers died on one slice, perhaps for lack of memory. See their logs, "
            "and run the command again."
        ) from None
    except (OSError, CancelledError):
        raise Unreachable(
            f"The Dask scheduler at {address} cannot be reached. Check the address and that it is "
            "up, then run the command again."
        ) from None
    except Exception as error:
        raise Unreachable(
            f"The Dask cluster at {address} failed with {type(error).__name__}. Check that its "
            "scheduler and workers have this Python, Dask and qmigrate, and any TLS settings."
        ) from None


def _require_address(address: str) -> None:
    try:
        scheme, place = parse_address(address)
        if "@" in place or scheme not in ("tcp", "tls"):
            raise ValueError
        parse_host_port(place)
    except ValueError:  # not quoted: it may be a database's URL, in the wrong place
        raise UsageError("Write --scheduler as tcp://HOST:PORT or tls://HOST:PORT.") from None
