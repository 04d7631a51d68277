import sys

from dispatch import main

if __name__ == "__main__":
    main("soaks", *sys.argv[1:])
