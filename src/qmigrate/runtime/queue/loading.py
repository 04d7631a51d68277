"""Finding the handler that `qmigrate work` is told to run."""

import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name
from typing import cast

from qmigrate.errors import UsageError
from qmigrate.runtime.queue.job import describe
from qmigrate.runtime.queue.lanes import Handler, check_handler


def load_handler(name: str) -> Handler:
    """`module:function`, looked for in the current folder first, as `python -m` would."""
    module, _, function = name.rpartition(":")
    if not module or not function or "://" in name:
        raise UsageError("Name the handler as module:function, such as tasks:run for tasks.py.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        handler = cast(Handler, resolve_name(f"{module}:{function}"))
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        own = last.filename.startswith("<") or Path(last.filename).name == "pkgutil.py"
        place = "" if own else f" ({last.filename}, line {last.lineno})"
        raise UsageError(
            f"The handler {name} cannot be loaded: {describe(error)}{place}. "
            "Check its name, and run from the folder that holds it or set PYTHONPATH."
        ) from None
    check_handler(handler)
    return handler
