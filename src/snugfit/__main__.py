import sys

from snugfit.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
