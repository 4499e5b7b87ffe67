/* What each operation leaves behind that a move must carry. */
#pragma once

#include <stdint.h>

#include "generated/calls.h"

typedef enum ob_effect_kind {
    OB_EFFECT_FORBIDS, /* nothing carries it. A new operation is one of these until it is listed */
    OB_EFFECT_NONE,    /* or something that is read from the driver, or noted by a wrapper around it */
    OB_EFFECT_NAMES,   /* it is repeated if it has named a handle that still lives */
    OB_EFFECT_ONCE,    /* the same, and so is the first with each key */
    OB_EFFECT_SETS,    /* the latest with each key is repeated */
    OB_EFFECT_LOADS,   /* code.c */
    OB_EFFECT_RETAINS,
    OB_EFFECT_ENDS_CONTEXT, /* perhaps */
} ob_effect_kind;

typedef struct ob_effect {
    uint8_t kind;
    uint8_t key;        /* a bit for each word of the arguments that says what is set; all bits for all of them */
    bool is_of_context; /* it ends with the current context */
    bool is_early;      /* it makes a context what it is, and needs nothing but contexts */
    const char *why;    /* it forbids, if its name does not say enough */
} ob_effect;

/* By operation. */
const ob_effect *ob_effects(void);
