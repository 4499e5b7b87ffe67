/* What the driver will say of code that it has not seen, as read from the cubin. A prediction is made only if the
 * driver has borne out one for each of its traits. docs/internals/cache.md has the rules. The caller holds the client's
 * lock. */
#pragma once

#include "client/kernel/images.h"
#include "client/model/function.h"
#include "protocol/cubin.h"

typedef struct ob_description {
    ob_found found;
    ob_parameter parameters[OB_MAX_FOUND_PARAMETERS];
} ob_description;

/* The cubin that the driver will take from these images for the thread's context, which is active. Null if that is in
 * doubt, or would take longer to read than to ask about. Pauses. */
ob_cubin *ob_prediction_read(ob_thread *thread, const ob_images *images);

/* Whether it is sure to load, given the memory. */
bool ob_predict_load(const ob_thread *thread, const ob_context *context, const ob_cubin *cubin);

/* The driver has loaded it into that context. */
void ob_prediction_note_load(ob_thread *thread, const ob_context *context, const ob_cubin *cubin);

/* Describes a kernel of `code`, with no handles, as a first look-up in `context` would. False if that is not sure. */
bool ob_predict_look_up(const ob_thread *thread, const ob_context *context, const ob_code *code, uint64_t name_hash,
                        ob_description *predicted);

/* The driver has described it so, with no handles. */
void ob_prediction_note_look_up(ob_thread *thread, const ob_context *context, const ob_code *code, uint64_t name_hash,
                                const ob_description *actual);

/* What must be remembered if a prediction about this cubin is wrong. No more are then made for its format. */
uint64_t ob_prediction_key_of_doubt(const ob_context *context, const ob_cubin *cubin);
