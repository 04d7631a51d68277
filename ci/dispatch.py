"""Runs the modules of one folder here: all of them, or one by name with its own arguments."""

import pkgutil
import sys
from importlib import import_module


def main(folder, name=None, *arguments):
    modules = pkgutil.iter_modules(import_module(folder).__path__)
    names = [module.name for module in modules if not module.name.startswith("_")]
    if name and name not in names:
        sys.exit(f"Choose one of: {', '.join(names)}")
    for each in [name] if name else names:
        print(f"\n== {each}", flush=True)
        import_module(f"{folder}.{each}").main(list(arguments))
