"""`python -m jitquant`."""

from jitquant.cli import main

if __name__ == "__main__":
    main()
