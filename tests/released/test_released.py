"""What was stored with a release, or written against it, keeps working. Each folder here is one release's record."""

import functools
import io
import json
import lzma
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

import rope_kernels as rk
from tests.released import graphs, record
from tests.support.memory import assert_same_bits, assert_within_ulps

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/pickles.pt"))]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def each(read):
    """Parametrize over the entries that `read` finds in every release."""
    entries = [(name, entry, f"{folder.name}-{name}") for folder in RELEASES for name, entry in read(folder).items()]
    assert entries
    return pytest.mark.parametrize(("name", "entry"), [pytest.param(*entry[:2], id=entry[2]) for entry in entries])


def unpickled(entry):
    return pickle.loads(bytes(entry["pickle"].tolist()))


def spelled_out(parameters):
    """With `**rope_options` as the options of `RoPEForward` that it stood for."""
    if not parameters or parameters[-1][0] != "rope_options":
        return parameters
    return parameters[:-1] + json.loads((Path(__file__).parent / "eb92abd" / "names.json").read_text())["RoPEForward"]


def results(op, entry, device):
    arguments = {name: tensor.to(device, copy=True) for name, tensor in entry["arguments"].items()}
    op.prepare(device).execute(**arguments)
    return {name: arguments[name].cpu() for name in entry["results"]}


@each(lambda folder: torch.load(folder / "pickles.pt")["ops"])
def test_a_pickled_op_gives_its_results(name, entry, device):
    constructed = results(record.OPS[name].construct(), entry, device)
    for output, result in results(unpickled(entry), entry, device).items():
        assert_same_bits(result, constructed[output])
        if result.is_floating_point():
            # One ULP, since the last bit of a cosine or an exponential differs from one processor to the next.
            assert_within_ulps(result, entry["results"][output].double(), floor=1e-5)
        else:
            assert_same_bits(result, entry["results"][output])


def saved_graphs(folder):
    if not (path := folder / "graphs.zip.xz").exists():  # the first release could not save any
        return {}
    ops, archive = (
        torch.load(folder / "pickles.pt")["ops"],
        zipfile.ZipFile(io.BytesIO(lzma.decompress(path.read_bytes()))),
    )
    return {name: (archive.read(name), ops.get(name.rpartition("-")[0])) for name in archive.namelist()}


@each(saved_graphs)
@torch.no_grad()
def test_a_saved_graph_gives_the_results_of_its_call(name, entry):
    (saved, op), name = entry, name.rpartition("-")[0]
    if op:
        function, arguments = record.OPS[name].construct().prepare("cpu").execute, op["arguments"]
    else:
        function, arguments = graphs.other_calls()[name]
    outcomes = []
    for module in (torch.export.load(io.BytesIO(saved)).module(), graphs.Wrapper(function)):
        copies = {key: tensor.clone() for key, tensor in arguments.items()}
        returned = module(copies)
        outcomes.append([*copies.values(), *(() if op else returned)])
    for actual, expected in zip(*outcomes, strict=True):
        assert_same_bits(actual, expected)


@each(lambda folder: torch.load(folder / "pickles.pt")["frequencies"])
def test_pickled_frequencies_give_their_table(name, entry):
    frequencies = unpickled(entry)
    assert frequencies == rk.Frequencies(100.0, record.SCALINGS[name])
    torch.testing.assert_close(record.table_of(frequencies), entry["table"], rtol=0, atol=1e-5)


@each(lambda folder: json.loads((folder / "names.json").read_text()))
def test_a_released_call_binds_as_it_did(name, entry):
    value = functools.reduce(getattr, name.split("."), rk)
    if entry is None:
        return
    entry, now = map(spelled_out, (entry, record.parameters(value)))
    by_name = {parameter: (kind, default) for parameter, kind, default in now}
    for place, (parameter, kind, default) in enumerate(entry):
        assert kind not in POSITIONAL or now[place][:2] == [parameter, kind]
        assert by_name[parameter][0] in (kind, "POSITIONAL_OR_KEYWORD")
        assert default in (None, by_name[parameter][1]), parameter
    required = {parameter for parameter, kind, default in now if default is None and not kind.startswith("VAR_")}
    assert required <= {parameter for parameter, _, default in entry if default is None}


@each(lambda folder: {line.split("(")[0]: line for line in (folder / "schemas.txt").read_text().splitlines()})
def test_a_torch_op_keeps_its_schema(name, entry):
    assert str(getattr(torch.ops.rope_kernels, name.split("::")[1]).default._schema) == entry
