import pkgutil
import sys
from importlib import import_module

import benchmarks

if __name__ == "__main__":
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    names = [name for name in names if not name.startswith("_")]
    if sys.argv[1:] and sys.argv[1] not in names:
        sys.exit(f"Choose one of: {', '.join(names)}")
    for name in sys.argv[1:2] or names:
        print(f"\n== {name}", flush=True)
        import_module(f"benchmarks.{name}").main(sys.argv[2:])
