"""Programs from conda-forge, installed once into a cache."""

import asyncio
import os
import re
import shutil
from collections.abc import Callable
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
    return cached(spec, lambda prefix: asyncio.run(_download(spec, prefix, prefix.parent))) / "bin"


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """A folder in the cache, which `fill` has made."""
    cache = cache_directory()
    prefix = cache / re.sub(r"[^\w.]+", "-", name).strip("-.")
    finished = prefix / ".installed"
    mask = os.umask(0o022)  # the servers' user must be able to read them
    try:
        if not finished.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(cache / "install.lock"):
                if not finished.exists():
                    shutil.rmtree(prefix, ignore_errors=True)
                    fill(prefix)
                    finished.touch()
    except Exception as error:
        raise Unreachable(
            f"{name} could not be installed into {cache}: {error}. "
            "Check the network, or set QMIGRATE_CACHE to another folder."
        ) from error
    finally:
        os.umask(mask)
    return prefix


async def _download(spec: str, prefix: Path, cache: Path) -> None:
    packages = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=cache / "packages", show_progress=False)
