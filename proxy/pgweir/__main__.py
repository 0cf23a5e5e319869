"""`python -m pgweir`, which is the same as the pgweir command."""

from pgweir.cli.main import main

if __name__ == "__main__":
    main()
