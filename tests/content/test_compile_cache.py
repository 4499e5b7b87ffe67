"""What NVRTC compiles under Outboard is kept on the client, and never differs from a fresh compile."""

import pytest


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "not yet made" / "outboard-compiled" / "v1"


@pytest.fixture
def compile_kernel(remote, build_dir, folder):
    def run(*options, **variables):
        variables = {"CUDA_CACHE_PATH": str(folder.parents[1]), "LSAN_OPTIONS": "detect_leaks=0"} | variables
        return tuple(remote.check(build_dir / "tests/content/compiler", *options, env=variables).split())

    return run


def entries(folder):
    return list(folder.glob("?" * 64))


def test_a_second_process_finds_the_same_code(compile_kernel):
    _, fresh = compile_kernel("--no-cache")
    assert [compile_kernel(), compile_kernel()] == [("compiled", fresh), ("cached", fresh)]


def test_an_option_that_the_assembler_never_sees_gives_its_own_code(compile_kernel):
    _, exact = compile_kernel()
    _, rough = compile_kernel("-prec-div=false", "--no-cache")
    assert rough != exact
    assert compile_kernel("-prec-div=false") == ("compiled", rough)
    assert compile_kernel() == ("cached", exact)


@pytest.mark.parametrize("damage", [lambda data: data[:9], lambda data: data[:40] + b"?" + data[41:]])
def test_a_damaged_entry_is_compiled_again_and_mended(compile_kernel, folder, damage):
    _, fresh = compile_kernel()
    for entry in entries(folder):
        entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_kernel(), compile_kernel()] == [("compiled", fresh), ("cached", fresh)]


@pytest.mark.parametrize("setting", [{"CUDA_CACHE_DISABLE": "1"}, {"CUDA_CACHE_MAXSIZE": "100"}])
def test_the_drivers_variables_keep_entries_out(compile_kernel, folder, setting):
    assert compile_kernel(**setting)[0] == "compiled"
    assert not entries(folder)


def test_a_folder_that_cannot_be_made_costs_only_the_compile(compile_kernel):
    assert compile_kernel(CUDA_CACHE_PATH="/dev/null")[0] == "compiled"
