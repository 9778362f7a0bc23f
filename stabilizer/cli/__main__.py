"""``python -m stabilizer.cli``, the same as the ``stabilizer`` command."""

from .app import main

if __name__ == "__main__":
    main()
