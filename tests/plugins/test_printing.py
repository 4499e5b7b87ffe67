"""The plug-in for printing, on the CPU."""

import pytest

torch = pytest.importorskip("torch")

from print_cases import print_all  # noqa: E402


def test_tensors_print_as_ever_from_one_small_fetch(plugin, monkeypatch, capsys):
    expected, fetched = print_all("cpu"), []
    monkeypatch.setattr(torch._tensor_str, "_tensor_str", torch._tensor_str._tensor_str)
    monkeypatch.setattr(plugin("printing"), "is_remote", lambda tensor: True)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetched.append(tensor.numel()) or tensor.clone())
    plugin("printing").install()
    assert print_all("cpu") == expected and capsys.readouterr().err == ""

    fetched.clear()
    repr(torch.zeros(512, 4, 512))
    assert fetched == [6 * 4 * 6]
