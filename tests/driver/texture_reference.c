/* Texture references that no kernel can use. They keep only a filter mode. */
#include "driver.h"

struct CUtexref_st {
    td_object object;
    CUfilter_mode filter;
};

static const td_kind reference_kind = {free};

CUresult cuTexRefCreate(CUtexref *reference)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(reference != NULL);
    *reference = td_object_create(&reference_kind, sizeof **reference, context);
    return CUDA_SUCCESS;
}

CUresult cuTexRefDestroy(CUtexref reference)
{
    TD_ENTER();
    TD_VALID(td_object_is(reference, &reference_kind));
    td_object_destroy(reference);
    return CUDA_SUCCESS;
}

CUresult cuTexRefSetFilterMode(CUtexref reference, CUfilter_mode mode)
{
    TD_ENTER();
    TD_VALID(td_object_is(reference, &reference_kind));
    reference->filter = mode;
    return CUDA_SUCCESS;
}

CUresult cuTexRefGetFilterMode(CUfilter_mode *mode, CUtexref reference)
{
    TD_ENTER();
    TD_VALID(td_object_is(reference, &reference_kind) && mode != NULL);
    *mode = reference->filter;
    return CUDA_SUCCESS;
}
