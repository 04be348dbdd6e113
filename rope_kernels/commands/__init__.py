"""`python -m rope_kernels` and its commands."""

import argparse

from rope_kernels.commands import build, doctor
from rope_kernels.demo import run


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m rope_kernels",
        description="With no command, run each op on a real model's geometry, check it and time it. "
        "Exits with 1 on a mismatch.",
    )
    parser.set_defaults(command=lambda options: run.main())
    commands = parser.add_subparsers(title="commands")
    for name, module in {"build": build, "doctor": doctor}.items():
        commands.add_parser(name, help=module.__doc__, description=module.__doc__).set_defaults(command=module.main)
    build.add_arguments(commands.choices["build"])
    options = parser.parse_args(arguments)
    status: int = options.command(options)
    return status
