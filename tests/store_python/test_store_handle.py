"""`outboard.Store` with NumPy."""

import gc
import os
import signal
import sys
import threading
import tracemalloc

import numpy as np
import pytest

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def test_every_type_and_shape_comes_back(store):
    tensors = {name: np.arange(6).reshape(2, 3).astype(name) for name in TYPES.split()}
    tensors |= {"scalar": np.array(1.5), "empty": np.zeros((3, 0)), "../é \U0001f600": np.ones((1,) * 16)}
    version = store.put(tensors)
    fetched = store.get_many()
    assert (fetched.version, fetched.keys()) == (version, tensors.keys())
    for name, value in tensors.items():
        assert_same(fetched[name], value)
        assert_same(store.get(name, out=np.empty_like(value)), value)
        assert store.describe(name) == (name, value.dtype.name, value.shape, value.nbytes, version)
    fetched["int8"][0, 0] = 1
    assert [info.name for info in store.list("uint")] == ["uint16", "uint32", "uint64", "uint8"]


def test_awkward_arrays_keep_their_values(store):
    read_only = np.frombuffer(b"abcd", np.uint8)
    for value in (TABLE.T, TABLE[::-2], np.broadcast_to(TABLE[0], (3, 4)), read_only, np.float32(2)):
        store.put("x", value)
        assert_same(store.get("x"), np.asarray(value))
    store.put("x", TABLE.astype(">f4"))
    assert_same(store.get("x"), TABLE)


def test_arrays_are_not_copied(store):
    value = np.ones(1 << 20)
    tracemalloc.start()  # NumPy reports to it
    store.put("x", value)
    assert store.get("x", out=value) is value
    fetched = store.get("x")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < value.nbytes // 8
    view = fetched[-3:]
    del fetched
    gc.collect()
    assert view.tolist() == [1, 1, 1]


def test_calls_let_go_of_their_arrays(outboard, store):
    value, ids = TABLE.copy(), np.array([1])
    before = sys.getrefcount(value), sys.getrefcount(ids)
    store.put("x", value)
    store.get_into_async({"x": value}).result()
    store.prefetch("x", ids)
    with pytest.raises(ValueError):
        store.put({"x": outboard.Rows(ids, value)})
    assert (sys.getrefcount(value), sys.getrefcount(ids)) == before


def test_rows(outboard, store):
    store.put("table", TABLE)
    for ids in ([9, 0, 9], range(3), np.array([3, 1], np.uint8), np.arange(10)[::3], []):
        assert_same(store.prefetch("table", ids), TABLE[list(ids)])
    store.send({"table": outboard.Rows([2, 2], np.ones((2, 4), np.float32))}, outboard.Update.sgd(0.5, scale=3))
    store.put("table", outboard.Rows([0], np.full((1, 4), 7, np.float32)))
    out = np.empty((2, 4), np.float32)
    store.get_into({"table": outboard.Rows([2, 0], out)})
    assert out.tolist() == [[5, 6, 7, 8], [7, 7, 7, 7]]


def test_bad_calls_name_their_cause_and_change_nothing(outboard, store):
    version = store.put("table", TABLE)
    frozen = TABLE.copy()
    frozen.flags.writeable = False
    add = outboard.Update.add()
    for kind, cause, call in [
        (KeyError, "tabel", lambda: store.get("tabel")),
        (KeyError, "tabel", lambda: store.remove("table", "tabel")),
        (outboard.MismatchError, "float64", lambda: store.get("table", out=np.empty((10, 4)))),
        (outboard.MismatchError, "table", lambda: store.send({"table": TABLE[:2]}, add)),
        (IndexError, "10", lambda: store.prefetch("table", [10])),
        (IndexError, "-1", lambda: store.prefetch("table", [-1])),
        (TypeError, "integers", lambda: store.prefetch("table", np.array([1.0]))),
        (ValueError, "one dimension", lambda: store.prefetch("table", np.array([[1]]))),
        (ValueError, "2 row ids", lambda: store.send({"table": outboard.Rows([1, 2], TABLE[:1])}, add)),
        (ValueError, "contiguous", lambda: store.get("table", out=np.empty((4, 10), np.float32).T)),
        (ValueError, "read-only", lambda: store.get("table", out=frozen)),
        (TypeError, "list is not an array", lambda: store.put({"table": TABLE, "x": [1]})),
        (TypeError, "not an array", lambda: store.put("table", None)),
        (TypeError, "object", lambda: store.put("table", np.array([{}]))),
        (ValueError, "16 dimensions", lambda: store.put("table", np.ones((1,) * 17))),
        (ValueError, "not a name", lambda: store.put("table\0x", TABLE)),
        (TypeError, "not a name", lambda: store.put({1: TABLE})),
        (ValueError, "cannot be 0", lambda: outboard.Update.add(scale=0)),
        (TimeoutError, "no version after", lambda: store.wait(version, timeout=0.01)),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert store.usage()[:2] == (version, 1) and "table" in store and "x" not in store


def test_opening_fails_clearly(outboard, server):
    with pytest.raises(outboard.DeniedError, match="key"):
        outboard.Store(server.address, key="ab" * 32)


def test_a_pin_keeps_its_version_until_released(store):
    store.put("x", np.array(1))
    with store.pin() as pin:
        store.put("x", np.array(2))
        assert (store.get("x", pin=pin), store.get("x"), store.get_many(pin=pin).version) == (1, 2, pin.version)
    with pytest.raises(ValueError, match="released"):
        store.get("x", pin=pin)


def test_dropped_futures_still_happen_in_order(outboard, open_store):
    with open_store() as writer:
        writer.put_async({"x": np.zeros(3)})
        for _ in range(20):
            writer.send_async({"x": np.ones(3)}, outboard.Update.add())
        fetched = writer.get_async("x")
    assert fetched.result().tolist() == [20, 20, 20]
    with pytest.raises(outboard.ClosedError):
        writer.get("x")


def test_a_failure_that_nobody_looks_at_is_a_warning(outboard, open_store):
    with pytest.warns(RuntimeWarning, match="missing"), open_store() as store:
        store.send_async({"missing": TABLE}, outboard.Update.add())


def test_other_threads_run_while_a_call_waits(outboard, open_store, store):
    store.put("x", np.zeros(1))

    def train(own):
        with open_store() as trainer:
            trainer.join(3, own)
            trainer.send({"x": np.ones(1)}, outboard.Update.add(), in_round=True)
            trainer.barrier()

    threads = [threading.Thread(target=train, args=(own,)) for own in range(3)]
    for thread in threads:
        thread.start()
    store.wait(1)
    for thread in threads:
        thread.join()
    assert store.get("x") == 3


def test_a_late_trainer_is_named(outboard, store):
    store.join(["ada", "bob"], 0)
    with pytest.raises(outboard.TrainerError, match="bob"):
        store.barrier(timeout=0.01)


def test_a_signal_ends_a_wait_and_the_store_goes_on(store):
    def interrupt(*_):
        raise InterruptedError

    previous = signal.signal(signal.SIGUSR1, interrupt)
    with pytest.raises(InterruptedError):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        store.wait(0)
    signal.signal(signal.SIGUSR1, previous)
    assert store.put("x", TABLE) > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parent_connected(outboard, open_store, store):
    store.put("x", TABLE)
    pin = store.pin()
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(outboard.ClosedError):
                store.get("x")
            pin.release()
            store.close()
            open_store().put("x", TABLE + 1)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert_same(store.get("x", pin=pin) + 1, store.get("x"))
