"""Time a decode layer in BF16 and FP8, as our projections and as the GEMMs that the engines run."""

import argparse

from benchmark.chains import measure, report
from benchmark.chains.layers import LAYERS
from benchmark.layer import command

BLOCKS = 11


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.chains", description=__doc__)
    command.run(parser, arguments, LAYERS, measure, BLOCKS, report.chains)


if __name__ == "__main__":
    main()
