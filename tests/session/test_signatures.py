"""An operation's signature changes when the meaning of its bytes does, and only then."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEADER = """
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef enum { CU_RED, CU_GREEN } CUcolour;
typedef struct { int tag; union { CUevent event; char reserved[16]; } is; } CUholder;
CUresult cuFill(char *target, unsigned int length, CUcolour colour, CUstream stream);
CUresult cuHold(const CUholder *holder);
"""
OWN = """
enum { OB_ROOM = 4, OB_WINDOW = 64 };
typedef enum { OB_PLAIN, OB_FANCY } ob_form;
typedef struct { short low, high; } ob_inner;
typedef struct { ob_inner inners[OB_ROOM]; long wide; } ob_pair;
CUresult obPair(ob_pair *pair, unsigned form);
"""
ANNOTATIONS = """
CUholder type is.event=if[tag == CU_GREEN]
cuFill waited why=data op=0 target=out[length]
cuHold waited why=value op=1
obPair waited op=2 carries=[ob_form OB_WINDOW]
"""
MAIN = """
#include <stdio.h>
int main(void)
{
    for (int op = 0; op < OB_OP_COUNT; op++)
        if (ob_signatures[op] != 0)
            printf("%s %d:%lx\\n", ob_ops[op].name, op, ob_signatures[op]);
}
"""


@pytest.fixture(autouse=True)
def _once(plain_test_driver):
    """These need a compiler, and nothing of the build."""


@pytest.fixture
def signatures(load_api, tmp_path):
    """Each operation's number and signature, as compiled after some edits."""
    from generator import cuda_tables, output

    def after(*edits):
        texts = [HEADER, ANNOTATIONS, OWN]
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert any(old in text for text in texts), old
            texts = [text.replace(old, new) for text in texts]
        api = load_api(*texts)
        output.write(tmp_path / "generated/calls.h", cuda_tables.header(api))
        output.write(tmp_path / "main.c", [*cuda_tables.source(api), MAIN])
        subprocess.run(["cc", "-I.", "-Isrc", "main.c", "-o", "main"], cwd=tmp_path, check=True)
        return dict(map(str.split, subprocess.check_output(tmp_path / "main", text=True).splitlines()))

    return after


def test_names_spellings_and_other_functions_do_not_count(signatures):
    lines = ANNOTATIONS.strip().splitlines()
    edited = signatures(
        *(ANNOTATIONS, "\n".join([*reversed(lines), "cuAdded waited why=value op=7  # a comment"])),
        *("CUresult cuHold", "CUresult cuAdded(void);\nCUresult cuHold"),
        *("typedef struct CUstream_st", "typedef struct CUgraph_st *CUgraph;\ntypedef struct CUstream_st"),
        *("length", "size", "target", "to", "low, high;", "first; short int second;", "tag", "kind"),
        *("ob_inner", "ob_part", "OB_ROOM", "OB_PARTS", "OB_FANCY", "OB_ORNATE", "long wide", "long long wide"),
        *("CU_GREEN }", "CU_GREEN, CU_BLUE }", "char reserved[16];", "int added; char reserved[16];"),
        *("cuFill waited", "cuFill cached client server syncs required=to"),
    )
    assert edited.pop("cuAdded").startswith("7:")
    assert edited == signatures()


def test_each_change_of_meaning_changes_that_signature_alone(signatures):
    before = signatures()
    for name, old, new in [
        ("cuFill", "target=out", "target=inout"),
        ("cuFill", "out[length]", "out[length+1]"),
        ("cuFill", "out[length]", "out[length,colour]"),
        ("cuFill", "unsigned int length", "unsigned long length"),
        ("cuFill", "CUstream stream", "CUevent stream"),
        ("cuFill", "op=0", "op=0 always"),
        ("cuFill", "op=0", "op=0 revision=1"),
        ("cuHold", "reserved[16]", "reserved[24]"),
        ("cuHold", "tag == CU_GREEN", "tag == CU_RED"),
        ("cuHold", "CUevent event;", "struct { long before; CUevent inner; } event;"),
        ("obPair", "short low", "unsigned short low"),
        ("obPair", "long wide", "double wide"),
        ("obPair", "OB_ROOM = 4", "OB_ROOM = 6"),
        ("obPair", "OB_WINDOW = 64", "OB_WINDOW = 65"),
        ("obPair", "OB_PLAIN,", "OB_NEW, OB_PLAIN,"),
    ]:
        after = signatures(old, new)
        assert {each for each in before if before[each] != after[each]} == {name}, new


def test_every_type_of_the_protocol_is_in_a_signature(build_dir, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "api")
    from generator import cuda_model, cuda_signatures

    commands = json.loads((build_dir / "compile_commands.json").read_text())
    (command,) = [each["command"] for each in commands if each["file"].endswith("generated/calls.c")]
    cuda, *_ = [folder for folder in re.findall(r"-isystem (\S+)", command) if Path(folder, "cuda.h").exists()]
    api = cuda_model.load("cc", ROOT, cuda)
    covered = {name for call in api.calls.values() for name in cuda_signatures.Signature(api, call).types}
    headers = [ROOT / "src/protocol/messages.h", *(ROOT / "src/protocol/cuda").glob("*.h")]
    defined = {name for path in headers for name in re.findall(r"\} (ob_\w+);", path.read_text())}
    assert len(defined) > 30 and defined - covered == set(), "name it in the `carries` of an operation"
