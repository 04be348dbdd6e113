"""One suite for each op."""

from benchmark.suites import activation, fused, rope, tail, vision
from benchmark.workload import Workload

SUITES: dict[str, list[Workload]] = {
    "rope": [*rope.WORKLOADS],
    "vision": [*vision.WORKLOADS],
    "tail": [*tail.WORKLOADS],
    "activation": [*activation.WORKLOADS],
    "fused": [*fused.WORKLOADS],
}
