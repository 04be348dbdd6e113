"""Print a hash of each variant's machine code. Run it before and after a refactor, and compare the two outputs."""

import argparse
import hashlib
import io

from elftools.elf.elffile import ELFFile

from tests.ops.projection.geometries import BRANCHES, FP8_FORMS, FP8_MODELS, LONG, MODELS, QUANTIZING, WIDE_MODELS
from tests.support.geometries import COMPILED

PROJECTIONS = MODELS | BRANCHES | LONG | QUANTIZING | FP8_FORMS | FP8_MODELS | WIDE_MODELS
GEOMETRIES = COMPILED | {f"projection-{name}": geometry for name, geometry in PROJECTIONS.items()}


def fingerprint(cubin: bytes) -> str:
    """Of the instructions alone, so that a kernel's name does not count."""
    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    code = b"".join(section.data() for section in sections if section.name.startswith(".text."))
    return f"{hashlib.sha256(code).hexdigest()[:16]} {len(code):>6} bytes"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.machine_code", description=__doc__)
    parser.add_argument("--arch", nargs="+", default=["sm_90a", "sm_100a"])
    parser.add_argument("--filter", default="", metavar="TEXT", help="only geometries whose name contains this")
    options = parser.parse_args()
    for name, geometry in GEOMETRIES.items():
        for arch in options.arch if options.filter in name else ():
            for variant, artifact in enumerate(geometry.construct().compile(arch)):
                print(f"{name:<40}{arch:<9}{variant} {fingerprint(artifact.cubin)}", flush=True)


if __name__ == "__main__":
    main()
