"""Node from conda-forge with packages from npm, for the Node example and the libraries' tests."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from qmigrate.errors import Unreachable
from qmigrate.sandbox.packages import cache_directory, install

NODE = "nodejs 24.*"


@dataclass(frozen=True)
class Node:
    """Run `[node.program, script]` with `env=node.environment`; `require` finds the packages."""

    program: Path
    environment: dict[str, str]


def install_node(package: str) -> Node:
    """Node with one package such as "mongodb@7.0.0", installed once into the cache."""
    programs = install(NODE)
    prefix = cache_directory() / ("npm-" + re.sub(r"[^\w.]+", "-", package))
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "NODE_PATH": str(prefix / "node_modules"),
    }
    finished = prefix / ".installed"
    with FileLock(f"{prefix}.lock"):
        if not finished.exists():
            options = ["--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
            npm = subprocess.run(
                [programs / "npm", "install", "--prefix", prefix, *options, package],
                env=environment,
                capture_output=True,
                text=True,
            )
            if npm.returncode:
                raise Unreachable(f"npm could not install {package}:\n{npm.stderr[-1000:]}")
            finished.touch()
    return Node(programs / "node", environment)
