"""`outboard.Store` with PyTorch, JAX and ml_dtypes. Each test skips if its framework is not installed."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

NARROW = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
VALUES = [[0.5, 1, 2], [-4, 0, 8]]


def test_narrow_types_pass_between_frameworks(open_store):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    with (
        jax.default_device(jax.devices("cpu")[0]),
        open_store(arrays="torch") as in_torch,
        open_store(arrays="jax") as in_jax,
        open_store() as in_numpy,
    ):
        for name in (*NARROW, "float32"):
            in_torch.put("x", torch.tensor(VALUES).to(getattr(torch, name)))
            for store in (in_jax, in_numpy):
                value = store.get("x")
                assert (value.dtype.name, value.astype("float32").tolist()) == (name, VALUES)
                store.put("x", value)
            value = in_torch.get("x")
            assert (value.dtype, value.float().tolist()) == (getattr(torch, name), VALUES)
        with pytest.raises(ValueError, match="immutable"):
            in_jax.get("x", out=in_jax.get("x"))
        in_numpy.put("x", np.ones(2))
        with pytest.raises(TypeError, match="jax_enable_x64"):
            in_jax.get("x")


def test_fp4_passes_between_pytorch_the_store_and_safetensors(open_store, build_dir, environment, space, tmp_path):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")

    def command(*words, **options):
        subprocess.run(
            [build_dir / "bin/outboard", "store", *words, "--space", space], env=environment, check=True, **options
        )

    def assert_is_weight(value):
        assert (value.dtype, value.view(torch.uint8).tolist()) == (weight.dtype, [[0, 1, 2], [3, 4, 5]])

    weight = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    files.save_file({"imported": weight}, tmp_path / "in.safetensors")
    command("import", tmp_path / "in.safetensors")
    command("put", "singles", "-", "--dtype", "float4_e2m1fn", "--shape", "2,6", input=bytes(range(6)))
    with open_store(arrays="torch") as store:
        store.put("put", weight)
        for name in "imported", "singles", "put":
            assert_is_weight(store.get(name))
            assert_is_weight(store.prefetch(name, [0, 1]))
            assert_is_weight(store.get(name, out=torch.zeros(2, 3, dtype=torch.uint8).view(weight.dtype)))
    command("export", tmp_path / "out.safetensors")
    exported = files.load_file(tmp_path / "out.safetensors")
    assert len(exported) == 3
    for value in exported.values():
        assert_is_weight(value)


def test_fp4_passes_from_jax_to_pytorch(open_store):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]), open_store(arrays="torch") as store:
        store.put("x", jax.numpy.array([[0.5, 1, 2, 3], [4, 6, -1, 0]]).astype("float4_e2m1fn"))
        assert store.get("x").view(torch.uint8).tolist() == [[0x21, 0x54], [0x76, 0x0A]]


def test_a_model_is_loaded_in_place(store):
    torch = pytest.importorskip("torch")
    first, second = (torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)) for _ in range(2))
    first(torch.randn(5, 3))
    store.put(first.state_dict())
    loss = second(torch.randn(5, 3, requires_grad=True)).sum()
    store.get_into(second.state_dict())
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for value in (first[0].weight, first[0].weight.T, torch.tensor([1j]).conj(), torch.empty(0, 2)):
        store.put("x", value)
        assert store.get("x").tolist() == value.tolist()
    with pytest.raises((ValueError, BufferError, RuntimeError)):
        store.put("x", torch.empty(2, device="meta"))


def test_a_sparse_gradient_does_what_pytorchs_adagrad_does(outboard, open_store):
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding(10, 3, sparse=True)
    optimiser = torch.optim.Adagrad(table.parameters(), lr=0.1)
    ids = torch.tensor([1, 7, 1], dtype=torch.int32)
    with open_store(arrays="torch") as store:
        store.put("table", table.weight)
        for _ in range(3):
            optimiser.zero_grad()
            table(ids).square().sum().backward()
            store.send({"table": table.weight.grad}, outboard.Update.adagrad(0.1))
            optimiser.step()
        torch.testing.assert_close(store.get("table"), table.weight.detach())
        torch.testing.assert_close(store.prefetch("table", ids), table(ids).detach())


def run_remotely(remote, build_dir, script):
    remote.check(sys.executable, "-c", textwrap.dedent(script), env={"PYTHONPATH": str(build_dir / "lib/python")})


@pytest.mark.gpu
def test_pytorchs_cuda_tensors_are_copied_in_the_current_stream(remote, build_dir):
    script = """
        import outboard, torch
        store = outboard.Store(arrays="torch")
        x, y = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(1), x.add_(0), x.sum(), torch.cuda.synchronize()  # a first launch waits
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            x.add_(1)
            store.put("x", x)
            torch.cuda._sleep(200_000_000)
            y.add_(5)
            store.get("x", out=y)
            total = y.sum().item()
        assert store.get("x").min() == 1, store.get("x")
        assert total == 1 << 20, total
        store.put("table", torch.arange(40.0).reshape(10, 4).bfloat16())
        rows = store.prefetch("table", torch.tensor([9, 0]).cuda(), out=torch.empty(2, 4, dtype=torch.bfloat16).cuda())
        assert rows.cpu().tolist() == [[36, 37, 38, 39], [0, 1, 2, 3]], rows
    """
    run_remotely(remote, build_dir, script)


@pytest.mark.gpu
def test_jax_and_cupy_arrays_on_the_gpu(remote, build_dir):
    script = """
        import os
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import cupy, jax, outboard
        store = outboard.Store()
        x = jax.numpy.arange(4, dtype="float32") * 2
        assert x.device.platform == "gpu", x.device
        store.put("x", x)
        y = store.get("x", out=cupy.empty(4, "float32"))
        store.put("y", y + 1)
        assert store.get("y").tolist() == [1, 3, 5, 7], store.get("y")
    """
    run_remotely(remote, build_dir, script)
