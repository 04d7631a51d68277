"""The ready-made migrations that ship with qmigrate."""

from pathlib import Path

import qmigrate


def migrations_directory() -> Path:
    """Inside the package when installed from a wheel, and at the top of a checkout."""
    package = Path(qmigrate.__file__).parent
    installed = package / "migrations"
    return installed if installed.is_dir() else package.parents[1] / "migrations"
