"""The command line: `python -m cublas_grouped doctor`."""

import argparse

from . import _doctor


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cublas_grouped")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show what is installed, what works, and how to mend it")
    parser.parse_args()
    for line in _doctor.report():
        print(line, flush=True)


if __name__ == "__main__":
    _main()
