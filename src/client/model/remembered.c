#include "client/model/remembered.h"

#include <stdlib.h>

#include "base/clock.h"
#include "client/model/capture.h"
#include "client/model/device.h"
#include "generated/client_calls.h"
#include "job/environment.h"

/* So that one program with ever new questions cannot push out what all the others have learnt. */
enum { MAX_LEARNT_BYTES = OB_MAX_REMEMBERED / 2 };

void ob_remembered_start(ob_model *model, uint8_t *bytes, size_t size)
{
    model->remembered.received = bytes;
    model->remembered.uses_cache = !ob_environment_is_on(OB_ENV_NO_CACHE);
    for (ob_reader reader = ob_reader_over(model->remembered.received, model->remembered.uses_cache ? size : 0);
         reader.at != reader.end;) {
        uint64_t key = ob_get_word(&reader);
        uint8_t *block = reader.at;
        if (ob_get_block(&reader, &(size_t){0}) == NULL || key == 0 ||
            !ob_table_put(&model->remembered.answers, key, block))
            return;
    }
}

const void *ob_remembered_find(const ob_thread *thread, uint64_t key, size_t *size)
{
    ob_model *model = ob_model_of(thread);
    const uint64_t *block = key != 0 ? ob_table_get(&model->remembered.answers, key) : NULL;
    if (block == NULL)
        return NULL;
    *size = block[0];
    return block + 1;
}

bool ob_remembered_has_room(const ob_thread *thread)
{
    return ob_model_of(thread)->remembered.learnt_bytes < MAX_LEARNT_BYTES;
}

void ob_remember(ob_thread *thread, uint64_t key, const void *answer, size_t size)
{
    ob_model *model = ob_model_of(thread);
    if (key == 0 || size > OB_MAX_REMEMBERED_ANSWER || !ob_remembered_has_room(thread) ||
        ob_table_get(&model->remembered.answers, key))
        return;
    uint8_t *block = malloc(ob_block_wire_size(answer, size)), *at = block;
    if (block == NULL || !ob_table_put(&model->remembered.answers, key, block)) {
        free(block);
        return;
    }
    ob_put_block(&at, answer, size);
    model->remembered.learnt_bytes += sizeof key + (size_t)(at - block);
    if (model->remembered.uses_cache)
        ob_submit_obRemember(thread, OB_POST, key, answer, size);
}

static bool is_undisturbed(const ob_context *context)
{
    return context != NULL && context->active && context->fault == CUDA_SUCCESS && context->history != 0 &&
           context->session->model->host_functions_pending == 0;
}

bool ob_may_find_ahead(ob_thread *thread, ob_context *context)
{
    /* The program has not asked how full the device is, so its capture must not suffer for that. */
    return is_undisturbed(context) &&
           (!ob_capture_is_any_active() || ob_now() + OB_SECOND < ob_devices[context->facts.device].free_good_until) &&
           ob_device_has_ample_memory(thread, context) && is_undisturbed(context);
}

bool ob_may_load_ahead(ob_thread *thread, ob_context *context)
{
    return !ob_capture_is_any_active() && ob_may_find_ahead(thread, context) && !ob_capture_is_any_active();
}
