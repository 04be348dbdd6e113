import pytest

from tests.support.schedules import MAINLOOPS


@pytest.fixture(params=MAINLOOPS)
def mainloop(request):
    """The test's projections run each mainloop in turn. The torch backend has only one."""
    if request.param != "direct" and not request.node.get_closest_marker("gpu"):
        pytest.skip("needs a kernel")
    with MAINLOOPS[request.param]():
        yield request.param
