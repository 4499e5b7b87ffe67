"""Making, asking about and destroying things waits only for what the client cannot know."""

import re

import pytest


@pytest.mark.parametrize(
    ("name", "each_step"),
    [
        ("steps_that_build_a_new_graph", 0),
        ("steps_that_load_and_unload", 0),
        ("steps_that_set_and_get", 0),
        ("steps_that_give_a_graph_a_user_object", 0),
        ("steps_that_make_a_texture", 3),
        ("steps_that_run_new_code", 1),
        ("steps_that_free_after_joining_a_stream", 1),
    ],
)
def test_round_trips_of_a_step(remote, extra_round_trips, name, each_step):
    extra = extra_round_trips(remote, name)
    assert extra <= 100 * each_step + 3, remote.report["round_trips_by_function"]  # Some ask how full the device is.


@pytest.mark.parametrize(
    ("name", "functions", "most"),
    [
        ("a_sweep_through_a_library", ("cuLibrary", "cuKernel"), 4),
        # What other tests allocate meanwhile would pass for the copies' memory.
        pytest.param(
            "a_module_that_is_loaded_again_and_again",
            ("cuModuleLoad", "cuModuleGetGlobal", "cuModuleUnload"),
            9,
            marks=pytest.mark.whole_gpu,
        ),
        ("a_walk_through_a_captured_graph", ("cuGraph", "cuStreamBegin", "cuStreamEnd"), 4),
        ("the_occupancy_of_each_kernel_in_a_small_graph", ("cuGraph", "cuOccupancy"), 2),
        ("two_libraries_that_are_built_in", ("cuLibraryLoadData",), 1),
        ("unloads_after_each_stream_has_finished", ("cuModuleUnload",), 0),
        ("clusters_of_every_shape", ("cuLaunch",), 2),
        ("a_search_for_a_block_size", ("cuOccupancy",), 1),
        ("an_end_after_finished_work", ("cuDevicePrimaryCtxRelease",), 0),
        ("an_end_amid_work", ("cuDevicePrimaryCtxRelease",), 1),
    ],
)
def test_round_trips_of_a_first_run(direct, remote, contract, name, functions, most):
    native = direct.check(contract, name)
    assert remote.check(contract, name, env={"OUTBOARD_NO_CACHE": "1"}) == native
    counts = remote.report["round_trips_by_function"]
    assert sum(count for function, count in counts.items() if function.startswith(functions)) <= most, counts
    remote.check(contract, name)
    assert remote.check(contract, name) == native  # On what the server remembers.


def test_new_code_is_refused_as_natively(direct, contract):
    direct.check(contract, "steps_that_run_new_code")


@pytest.mark.parametrize(("offset", "size"), [(0, 64), (8, 1), (18, 2), (40, 8), (64, 1024)])
def test_a_damaged_cubin_is_refused_at_the_same_call(direct, remote, build_dir, tmp_path, offset, size):
    image = bytearray((build_dir / "tests/content/fat_kernel.fatbin").read_bytes())
    for cubin in re.finditer(b"\x7fELF", bytes(image)):
        image[cubin.start() + offset : cubin.start() + offset + size] = bytes(size)
    (tmp_path / "damaged").write_bytes(image)
    command = (build_dir / "tests/content/fat_loader", "library", tmp_path / "damaged")
    assert remote.run(*command).stdout == direct.run(*command).stdout
