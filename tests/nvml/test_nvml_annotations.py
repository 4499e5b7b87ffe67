"""What the NVML generator will not let through."""

import re
from pathlib import Path

import pytest

API = Path(__file__).parents[2] / "api"
HEADER = """
typedef enum { NVML_SUCCESS } nvmlReturn_t;
typedef struct nvmlDevice_st *nvmlDevice_t;
typedef struct { unsigned count; int *items; struct { nvmlDevice_t owner; } inner; } nvmlList_t;
nvmlReturn_t nvmlGetList(nvmlList_t *list, char *name, unsigned length);
"""
COMPLETE = "nvmlGetList query list.items=out[count] list.inner.owner=out name=text[length]"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(API)
    from generator import nvml_model

    def from_line(line):
        (tmp_path / "nvml.h").write_text(HEADER)
        (tmp_path / "nvml.api").write_text(line)
        return nvml_model.load("cc", tmp_path, str(tmp_path))

    return from_line


def test_an_array_inside_a_struct_gets_a_slot_of_its_own(load):
    (function,) = load(COMPLETE).functions
    assert [slot["shape"] for slot in function.slots] == [f"OB_NVML_{x}" for x in ("FIXED", "STRING", "VALUE", "ARRAY")]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "no annotation for: nvmlGetList"),
        (COMPLETE.replace("list.items=out[count]", ""), "say what list.items"),
        (COMPLETE.replace("list.inner.owner=out", ""), "say what list.inner.owner"),
        (COMPLETE.replace("name=text[length]", ""), "a pointer to char needs"),
        (COMPLETE + " nmae=text[length]", "nmae matches nothing"),
        (COMPLETE + " unchanging", "cannot keep an answer with an array"),
        (COMPLETE.replace("query", "qurey"), "the kind is not one of"),
    ],
)
def test_an_incomplete_annotation_fails_the_build(load, line, complaint):
    with pytest.raises(Exception, match=re.escape(complaint)):
        load(line)


def test_no_function_that_is_named_for_a_change_runs_on_the_server():
    forwarded = re.findall(r"(?m)^(nvml\w+) +(?:query|custom)\b", (API / "nvml/nvml.api").read_text())
    change = r"(Set|Clear|Reset|Create|Destroy|Modify|Remove|Freeze|Write|Discover|Activate|Update)(?![a-z])"
    assert len(forwarded) > 300
    assert [name for name in forwarded if re.search(change, re.sub("EventSet(Create)?|GpuSet", "", name))] == []
