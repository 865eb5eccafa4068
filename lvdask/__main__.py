"""``python -m lvdask``."""

from lvdask.cli import run

if __name__ == "__main__":
    run()
