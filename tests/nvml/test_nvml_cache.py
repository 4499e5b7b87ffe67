"""The answers that the client keeps, against those that NVML itself gives."""

from pathlib import Path

import pytest
from launchers import Direct, ThroughOutboard

TWO_DEVICES = {"OUTBOARD_TEST_DEVICES": "2"}


@pytest.mark.parametrize("seed", ["1", "2"])
def test_kept_answers_equal_nvmls_own(build_dir: Path, on_gpu: bool, tmp_path: Path, direct: Direct, seed: str) -> None:
    program = build_dir / "tests/nvml/nvml_random_questions"
    native = direct.check(program, seed, env=TWO_DEVICES).splitlines()
    with ThroughOutboard(build_dir, on_gpu, tmp_path, TWO_DEVICES) as server:
        ours = server.check(program, seed).splitlines()
    assert [pair for pair in zip(native, ours, strict=True) if pair[0] != pair[1]][:10] == []
    assert sum(" = 0," in line for line in native) > len(native) / 10
    assert server.report["round_trips"] < len(ours) / 2
