"""Every query of pynvml, on NVIDIA's NVML, natively and through Outboard."""

import json
import re
import sys
from pathlib import Path

import pytest

QUERIES = (sys.executable, "-W", "ignore", Path(__file__).with_name("pynvml_queries.py"))
# Readings that move by themselves, or with other users of the GPU: only their codes are compared.
MOVING = re.compile(
    r"Utilization|Samples|Process(es|Detail)|MemoryInfo|MemoryUsage|MemSizeInfo|Temperature(V1?)?$|Thermal|FanSpeed"
    r"|PowerUsage|Energy|Throughput|Violation|Current(Clock|Profiles)|GetClock(Info)?$|Pstates|PerformanceState$"
    r"|PowerState|CurrPcie|PcieSpeed|BBX|Attestation|AccountingPids"
)
ATTEMPTS = 3


@pytest.mark.gpu
def test_every_query_answers_as_it_does_natively(direct, remote):
    pytest.importorskip("pynvml")

    def stable_answers(launcher):
        answers = json.loads(launcher.check(*launcher.foreign(*QUERIES)))
        return {name: answer["code"] if MOVING.search(name) else answer for name, answer in answers.items()}

    # Even a code can move, when a process comes or goes, so only what differs every time counts.
    differences = None
    for _ in range(ATTEMPTS):
        native, ours = stable_answers(direct), stable_answers(remote)
        assert len(native) > 250 and native["nvmlDeviceGetName"]["code"] == 0
        suspects = native if differences is None else differences
        differences = {name: (native[name], ours.get(name)) for name in suspects if native[name] != ours.get(name)}
        if not differences:
            return
    pytest.fail("\n".join(f"{name}: native {a}, Outboard {b}" for name, (a, b) in differences.items()), pytrace=False)
