"""Programs from conda-forge, installed once into a cache."""

import asyncio
import os
import re
import shutil
from pathlib import Path

from qmigrate.errors import Unreachable, UsageError

try:
    import rattler
    from filelock import FileLock
except ImportError:
    raise UsageError(
        "Throw-away servers need the sandbox extra. In the checkout: pip install '.[sandbox]'"
    ) from None


def cache_directory() -> Path:
    if chosen := os.environ.get("QMIGRATE_CACHE"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:
        # PostgreSQL then runs as another user, who cannot enter root's home.
        return Path("/var/cache/qmigrate")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qmigrate"


def install(spec: str) -> Path:
    """The bin directory of a package such as "postgresql 17.*"."""
    cache = cache_directory()
    prefix = cache / re.sub(r"[^\w.]+", "-", spec).strip("-.")
    finished = prefix / ".installed"
    if finished.exists():
        return prefix / "bin"
    mask = os.umask(0o022)  # the servers' user must be able to read them
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "install.lock"):
            if not finished.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_download(spec, prefix, cache))
                finished.touch()
    except Exception as error:
        raise Unreachable(
            f"{spec} could not be installed from conda-forge into {cache}: {error}. "
            "Check the network, or set QMIGRATE_CACHE to another folder."
        ) from error
    finally:
        os.umask(mask)
    return prefix / "bin"


async def _download(spec: str, prefix: Path, cache: Path) -> None:
    packages = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=cache / "packages", show_progress=False)
