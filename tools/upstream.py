"""Show what another release of an engine has changed in the code that its plugin relies on.

Run it where each release is installed, or with it first on PYTHONPATH, and compare the two outputs with diff.
"""

import argparse
import ast
import importlib

from rope_kernels.integrations.engines.releases import Releases, fingerprint, resolve, syntax_tree


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.upstream", description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("--without-gpu", action="store_true", help="use the tests' stand-ins for its GPU libraries")
    options = parser.parse_args()
    if options.without_gpu:
        importlib.import_module(f"tests.integrations.engines.{options.engine}.stand_ins")
    releases: Releases = importlib.import_module(f"rope_kernels.integrations.{options.engine}.releases").RELEASES
    for name, known in releases.fingerprints.items():
        try:
            tree = syntax_tree(resolve(name))
        except (ImportError, AttributeError) as error:
            print(f"# {name}: GONE, {error}\n")
        else:
            found = fingerprint(tree)
            print(f"# {name}: {found}, {'known' if found in known.split() else 'NEW'}\n{ast.unparse(tree)}\n")


if __name__ == "__main__":
    main()
