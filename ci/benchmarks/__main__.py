import sys

from dispatch import main

if __name__ == "__main__":
    main("benchmarks", *sys.argv[1:])
