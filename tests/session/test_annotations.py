"""What the driver's generator makes of an annotation, and what it will not let through."""

import pytest

HEADER = """
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct { int size; } CUplain;
typedef struct { int count; struct { CUevent first, second; } events; } CUinner;
typedef struct CUholder_st {
    int tag;
    union { CUinner inner; struct { const CUinner *list; int length; } many; void *bytes; } is;
} CUholder_v1;
typedef CUholder_v1 CUholder;
CUresult cuFill(void *bytes, int size, const CUplain *plain, CUstream stream);
CUresult cuFill_ptsz(void *bytes, int size, const CUplain *plain, CUstream stream);
CUresult cuHold(const CUholder *holder);
"""
FILL, HOLD = "cuFill waited why=data op=0 bytes=out[size]\n", "cuHold waited why=value op=1\n"
HOLDER = """
CUholder type
    is.inner=if[tag == 1] is.inner.events.second=weak
    is.many=if[tag == 2] is.many.list=in[is.many.length]
    is.bytes=value
"""


def test_parameters_get_their_directions(load_api):
    call = load_api(HEADER, FILL + HOLD + HOLDER).calls["cuFill"]
    assert [argument.mode for argument in call.arguments] == ["out", "value", "in", "handle"]
    assert call.per_thread_name == "cuFill_ptsz"


def test_handles_are_found_in_structs_in_unions_and_behind_pointers(load_api):
    (holder,) = load_api(HEADER, FILL + HOLD + HOLDER).calls["cuHold"].arguments
    assert [(site.path, site.role, site.detail, site.conditions) for site in holder.sites] == [
        ("$.is.inner.events.first", "handle", "CUevent", ("$.tag == 1",)),
        ("$.is.inner.events.second", "weak", "CUevent", ("$.tag == 1",)),
        ("$.is.many.list", "in", "$.is.many.length", ("$.tag == 2",)),
    ]
    assert [site.path for site in holder.sites[2].inner] == ["$.events.first", "$.events.second"]


def test_a_restatement_takes_the_cost_of_what_it_calls(load_api):
    note = load_api(HEADER, "cuFill cached client early  # why\ncuHold = cuFill(0, 0, 0, 0)").calls["cuHold"].annotation
    assert (note.kind, note.flags, note.comment) == ("cached", {"early"}, "why")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (FILL, "", "no annotation for: cuFill"),
        (FILL, FILL + "cuGone waited why=data op=2\n", "cuGone: no header declares it"),
        (FILL, FILL + FILL, "cuFill: already annotated"),
        (" bytes=out[size]", "", "bytes needs a direction and a size"),
        ("op=1", "op=1 sever", "unknown word sever"),
        ("cuHold waited", "cuHold wated", "unknown cost wated"),
        ("cuHold waited", "cuHold posted", "needs a `client` function"),
        ("why=value", "why=because", "unknown reason because"),
        (" why=value", "", "cuHold: can wait, and so needs a reason"),
        ("waited why=value", "posted client  # the first waits", "can wait, and so needs a reason"),
        ("cuHold waited", "cuHold varies client", "says how its cost varies"),
        (" op=1", "", "needs a number: the next is op=1"),
        ("op=1", "op=0", "op=0 is the number of cuFill"),
        (HOLD, "cuHold = ob_hold(holder)\n", "needs a cost"),
        ("op=1", "op=1 required=nothing", "nothing is required, but is no pointer"),
        ("op=1", "op=1 holder=inout", "cannot come back"),
        ("is.bytes=value", "", "is.bytes is a pointer"),
        ("is.bytes=value", "is.bytes=null", "is.bytes is in a union"),
        ("is.bytes=value", "is.bytes=server", "needs a `server` function"),
        ("is.bytes=value", "is.bytes=value is.bites=value", "is.bites names no member"),
        ("is.bytes=value", "is.bytes=valeu", "cannot read is.bytes=valeu"),
        ("is.inner=if[tag == 1]", "", "is.inner.events.first is in a union"),
        ("CUholder type", "CUgone type", "no header defines it"),
        ("CUevent first,", "CUevent first[2],", "first is an array"),
        ("CUevent first,", "CUstream first,", "a thread's default stream"),
    ],
)
def test_a_mistake_fails_the_build(load_api, old, new, complaint):
    from generator.annotations import AnnotationError

    with pytest.raises(AnnotationError, match=complaint):
        load_api(HEADER.replace(old, new), (FILL + HOLD + HOLDER).replace(old, new))
