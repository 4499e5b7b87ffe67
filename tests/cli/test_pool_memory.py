"""What a pool holds ahead of the program is bounded, and goes back."""

import select

from cli_rig import wait_until
from shared_server import GIB, MIB, OUT_OF_MEMORY, Lab, Puppet

STEP = 32 * MIB
STREAM = "state['stream']"
SYNCHRONIZE = f"call('cuStreamSynchronize', {STREAM})"
KEEP_ALL = "call('cuMemPoolSetAttribute', make('cuDeviceGetDefaultMemPool', 0), 4, byref(c_uint64(2**64 - 1)))"


def pooled(size: int) -> str:
    return f"make('cuMemAllocAsync', {size}, {STREAM})"


def use_and_free(address: int) -> str:
    return f"call('cuMemsetD8Async', {address}, 1, 4096, {STREAM}) or call('cuMemFreeAsync', {address}, {STREAM})"


def room(puppet: Puppet) -> int:
    return int(puppet("info()")[0])


def start(lab: Lab, limit: str) -> Puppet:
    lab.add_key("ada", "--memory", limit)
    lab.open()
    return lab.puppet("ada")


def test_spare_chunks_count_as_free_and_go_back(lab: Lab) -> None:
    puppet = start(lab, "20GiB")
    other = lab.puppet("ada")
    assert puppet(f"fill({puppet('alloc(MIB)')}, MIB, 0)") is None
    assert puppet(use_and_free(puppet(pooled(MIB)))) is puppet(SYNCHRONIZE) is None  # the worker's own buffers count
    wait_until(lambda: room(other) == room(puppet))
    at_first = room(other)
    address = puppet(pooled(8 * GIB))
    assert room(puppet) == at_first - 8 * GIB
    assert puppet(use_and_free(address)) is puppet(SYNCHRONIZE) is None
    assert room(puppet) == at_first
    assert room(other) >= at_first - at_first // 16
    wait_until(lambda: room(other) == at_first)


def test_a_pool_fills_the_limit_with_blocks_of_an_awkward_size(any_lab: Lab) -> None:
    puppet = start(any_lab, "2GiB")
    size, at_first, count = 17 * MIB, room(puppet), 0
    while (got := puppet(pooled(size))) != OUT_OF_MEMORY:
        assert isinstance(got, int)
        count += 1
    assert at_first - 2 * STEP <= count * size <= at_first


def test_a_small_block_pins_one_chunk_of_what_the_pool_keeps(any_lab: Lab) -> None:
    puppet = start(any_lab, "2GiB")
    most = room(puppet) - 3 * STEP
    assert puppet(KEEP_ALL) is puppet(use_and_free(puppet(pooled(most)))) is puppet(SYNCHRONIZE) is None
    assert isinstance(puppet(pooled(8)), int)
    assert puppet(f"hold(plain, {most})") is puppet("give_back()") is None
    assert isinstance(puppet(pooled(most)), int)


def test_queued_frees_with_gaps_between_them_make_room_for_a_larger_block(any_lab: Lab) -> None:
    puppet = start(any_lab, "2GiB")
    size = room(puppet) // STEP // 3 * STEP - 2 * STEP  # the context may yet take a little more
    blocks = [puppet(pooled(each)) for each in [size, STEP] * 3]
    assert all(isinstance(block, int) for block in blocks), (blocks, size, room(puppet))
    assert [puppet(use_and_free(block)) for block in blocks[::2]] == [None] * 3
    address = puppet(pooled(3 * size - STEP))
    assert puppet(f"fill({address}, 4096, 7), read({address})") == [None, 7]
    assert puppet(pooled(size)) == OUT_OF_MEMORY


def test_a_busy_pools_spare_chunks_go_to_a_session_that_lacks_them(lab: Lab) -> None:
    puppet = start(lab, "20GiB")
    other = lab.puppet("ada")
    assert puppet(use_and_free(puppet(pooled(GIB)))) is puppet(SYNCHRONIZE) is None
    most = room(puppet) - 4 * STEP
    turn_over = f"call('cuMemFreeAsync', {pooled(MIB)}, {STREAM}) or {SYNCHRONIZE}"
    assert puppet(turn_over) is None
    other.ask(f"hold(plain, {most})")
    while not select.select([other.process.stdout], [], [], 0.05)[0]:
        assert puppet(turn_over) is None
    assert other.answer() is None
