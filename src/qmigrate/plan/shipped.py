"""Where the ready-made migrations and the libraries' presets are."""

from pathlib import Path


def migrations_directory() -> Path:
    """Inside the package when installed from a wheel, and at the top of a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "migrations"
    return installed if installed.is_dir() else package.parents[1] / "migrations"
