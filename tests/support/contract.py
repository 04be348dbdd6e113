"""The promises of `execute` on a GPU. Each function fails if one is broken, which the planted faults prove."""

import contextlib
from unittest import mock

import torch

from rope_kernels.runtime import compiler, devices


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def allocates_nothing(call):
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    call.execute()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before, "execute allocated"


def compiles_nothing(call):
    with mock.patch.object(compiler, "artifact", side_effect=AssertionError("execute compiled")):
        call.check()


def does_not_synchronize(call):
    """Behind a long kernel, execute returns while that kernel still runs. A slow host gets longer ones."""
    for cycles in (10**8, 10**9, 4 * 10**9):
        sleeping = torch.cuda.Event()
        torch.cuda._sleep(cycles)
        sleeping.record()
        call.execute()
        if not sleeping.query():
            return
    raise AssertionError("execute synchronized")


def replays_on_new_inputs(call):
    graph = captured(call.execute)
    for _ in range(2):
        call.refresh()
        call.check(graph.replay)


def uses_the_given_stream(call, spell=lambda stream: stream):
    """The given stream is capturing and the current one is not, so only a launch on the given one waits."""
    # torch hands out 32 streams of each priority in turn, so one of the usual priority may be the capture's own.
    snapshot, other = call.snapshot(), torch.cuda.Stream(priority=-1)

    def execute():
        given = torch.cuda.current_stream()
        with torch.cuda.stream(other):
            call.execute(stream=spell(given))

    graph = captured(execute)
    torch.cuda.synchronize()
    snapshot.assert_unchanged()
    call.check(graph.replay)


def binds_its_device(call):
    """With another device current, as a mock has it, the launch happens inside a switch to the op's device."""
    index, events = torch.cuda.current_device(), []
    call.execute()

    @contextlib.contextmanager
    def switch(device):
        snapshot = call.snapshot()
        yield
        events.append((device, any(not torch.equal(live, snapshot.saved[at]) for at, live in snapshot.live.items())))

    call.refresh()
    with mock.patch.object(devices, "current_device", return_value=index + 1), mock.patch("torch.cuda.device", switch):
        call.execute()
    assert events == [(index, True)], "execute did not launch on its own device"


def waits_for_its_producer(call):
    """Every input is stale, positions and tables too, until a producer that released the op early writes it."""
    from tests.support.producer import late_writer

    write = late_writer(call.snapshot(), devices.architecture(torch.device("cuda")).name)
    write()
    graph = captured(lambda: (write(), call.execute()))

    def run():
        call.refresh()
        graph.replay()

    for _ in range(3):
        write()
        call.check(run)
