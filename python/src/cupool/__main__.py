"""The command `cupool`."""

import argparse
import sys

from cupool import _convert, _run

_BAD_USAGE = 2


def main() -> int:
    parser = argparse.ArgumentParser("cupool", description="CUDA memory pools.", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="{run,convert}")
    for name, module in (("run", _run), ("convert", _convert)):
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    options = parser.parse_args()
    try:
        return int(options.main(options))
    except ValueError as error:
        print(error, file=sys.stderr)
        return _BAD_USAGE


if __name__ == "__main__":
    sys.exit(main())
