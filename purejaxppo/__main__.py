"""`python -m purejaxppo` is the `purejaxppo` command."""

from purejaxppo.cli import main

if __name__ == "__main__":
    main()
