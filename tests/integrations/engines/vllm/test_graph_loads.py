import pickle
import time

from torch._inductor.standalone_compile import AOTCompiledArtifact

from tests.integrations.engines.vllm import engine  # noqa: F401

# isort: split
from vllm.compilation.caching import StandaloneCompiledArtifacts


def test_cached_graphs_load_one_at_a_time(configure, monkeypatch):
    def deserialize(entry):
        events.append("begins")
        time.sleep(0.02)
        events.append("ends")
        return f"graph {entry}"

    configure()
    events, artifacts = [], StandaloneCompiledArtifacts()
    monkeypatch.setattr(AOTCompiledArtifact, "deserialize", staticmethod(deserialize))
    for number in range(4):
        artifacts.insert("layer", str(number), pickle.dumps(number))
    artifacts.load_all()
    assert events == ["begins", "ends"] * 4
    assert [artifacts.get_loaded("layer", str(number)) for number in range(4)] == [f"graph {n}" for n in range(4)]
    assert AOTCompiledArtifact.deserialize is deserialize
