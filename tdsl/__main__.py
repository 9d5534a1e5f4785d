"""`python -m tdsl`."""

from tdsl.cli import main

if __name__ == "__main__":
    main()
