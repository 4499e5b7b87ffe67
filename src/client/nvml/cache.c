/* NVML leaves some bytes of its outputs alone, and they must stay the caller's. So each question is asked twice in one
 * round trip, with different bytes in the outputs: those on which the two replies agree are the ones that it wrote. */
#include "client/nvml/cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/table.h"
#include "client/nvml/question.h"
#include "client/nvml/session.h"
#include "job/servers.h"
#include "nvml_functions.h"

enum { TRIES = 2, MOST_ANSWERS = 8192, NUMBERED_GPUS = 64 };

static const uint8_t fillers[TRIES] = {0, UINT8_MAX};

typedef struct answer {
    ob_nvml_question question;
    ob_nvml_message replies[TRIES];
} answer;

static struct cache {
    ob_table answers; /* by the hash of the question */
    uint64_t gpus;    /* a bit for each whose handle has been given out */
} caches[OB_MAX_SERVERS];

/* One round trip's. The session's lock guards it. */
static struct {
    ob_nvml_questions questions;
    ob_nvml_question posed[TRIES * OB_NVML_MOST_QUESTIONS];
    ob_nvml_message requests[1 + TRIES * OB_NVML_MOST_QUESTIONS], replies[1 + TRIES * OB_NVML_MOST_QUESTIONS];
} batch;

static uint64_t key_of(const ob_nvml_question *question)
{
    return ob_hash(0, question, sizeof *question) | 1;
}

static const answer *find(const struct cache *cache, const ob_nvml_question *question)
{
    const answer *found = ob_table_get(&cache->answers, key_of(question));
    return found != NULL && memcmp(&found->question, question, sizeof *question) == 0 ? found : NULL;
}

static void free_replies(ob_nvml_message *replies)
{
    for (size_t i = 0; i < TRIES; i++)
        free(replies[i].storage);
}

static void free_answer(void *known)
{
    free_replies(((answer *)known)->replies);
    free(known);
}

void ob_nvml_cache_clear(size_t server)
{
    ob_table_clear(&caches[server].answers, free_answer);
    caches[server].gpus = 0;
}

/* Whether each byte was either written alike, or left alone. */
static bool agree(const ob_nvml_message *replies)
{
    for (size_t i = 0; i < OB_NVML_PARTS; i++) {
        ob_nvml_bytes one = replies[0].parts[i], other = replies[1].parts[i];
        if (one.size != other.size)
            return false;
        for (size_t at = 0; at < one.size; at++) {
            if (one.data[at] != other.data[at] && (one.data[at] != fillers[0] || other.data[at] != fillers[1]))
                return false;
        }
    }
    return replies[0].result == replies[1].result;
}

static bool will_last(size_t index, const ob_nvml_message *reply)
{
    if (reply->result == NVML_SUCCESS)
        return ob_nvml_names_only_gpus(index, reply->parts, OB_NVML_HANDLE_OUT);
    return reply->result == NVML_ERROR_NOT_SUPPORTED || reply->result == NVML_ERROR_FUNCTION_NOT_FOUND ||
           reply->result == NVML_ERROR_INSUFFICIENT_SIZE;
}

static void note_gpus(struct cache *cache, size_t index, const ob_nvml_message *reply)
{
    const ob_nvml_function *function = &ob_nvml_functions[index];
    for (const ob_nvml_field *field = function->fields; field < function->fields + function->field_count; field++) {
        uint32_t gpu = ob_nvml_count_at(reply->parts, field->place) - OB_NVML_FIRST_GPU_TOKEN;
        if (field->role == OB_NVML_HANDLE_OUT && gpu < NUMBERED_GPUS)
            cache->gpus |= UINT64_C(1) << gpu;
    }
}

/* Takes over the replies. */
static void remember(struct cache *cache, const ob_nvml_question *question, ob_nvml_message *replies)
{
    bool is_wanted = agree(replies) && will_last(question->index, &replies[0]) && cache->answers.count < MOST_ANSWERS &&
                     ob_table_get(&cache->answers, key_of(question)) == NULL;
    answer *made = is_wanted ? malloc(sizeof *made) : NULL;
    if (made == NULL || !ob_table_put(&cache->answers, key_of(question), made)) {
        free_replies(replies);
        free(made);
        return;
    }
    *made = (answer){*question, {replies[0], replies[1]}};
    note_gpus(cache, question->index, &replies[0]);
}

/* Sends the request, and then those of the batch's questions that have no answer yet. */
static nvmlReturn_t exchange_with_batch(struct cache *cache, size_t index, const ob_nvml_message *request,
                                        ob_nvml_message *reply)
{
    ob_nvml_question *questions = batch.questions.each;
    size_t count = 0;
    for (size_t i = 0; i < batch.questions.count; i++) {
        bool is_repeat = i > 0 && memcmp(&questions[i], &questions[0], sizeof *questions) == 0;
        if (!is_repeat && find(cache, &questions[i]) == NULL)
            questions[count++] = questions[i];
    }
    batch.requests[0] = *request;
    for (size_t i = 0; i < TRIES * count; i++) {
        batch.posed[i] = questions[i / TRIES];
        batch.requests[1 + i] = ob_nvml_question_pose(&batch.posed[i], fillers[i % TRIES]);
    }
    nvmlReturn_t result = ob_nvml_exchange_all(index, batch.requests, batch.replies, 1 + TRIES * count);
    if (result != NVML_SUCCESS)
        return result;
    *reply = batch.replies[0];
    for (size_t i = 0; i < count; i++)
        remember(cache, &questions[i], &batch.replies[1 + TRIES * i]);
    return NVML_SUCCESS;
}

/* Makes the reply that the server would send to this request. */
static nvmlReturn_t replay(const answer *known, const ob_nvml_message *request, ob_nvml_message *reply)
{
    uint8_t *next = malloc(known->replies[0].wire_size);
    if (next == NULL)
        return NVML_ERROR_MEMORY;
    *reply = (ob_nvml_message){.result = known->replies[0].result, .storage = next};
    for (size_t i = 0; i < OB_NVML_PARTS; i++) {
        ob_nvml_bytes one = known->replies[0].parts[i], other = known->replies[1].parts[i], sent = request->parts[i];
        if (one.data == NULL)
            continue;
        reply->parts[i] = (ob_nvml_bytes){next, one.size};
        for (size_t at = 0; at < one.size; at++)
            *next++ = one.data[at] == other.data[at] || at >= sent.size ? one.data[at] : sent.data[at];
    }
    return NVML_SUCCESS;
}

nvmlReturn_t ob_nvml_cache_exchange(size_t server, size_t index, ob_nvml_message *request, ob_nvml_message *reply)
{
    struct cache *cache = &caches[server];
    ob_nvml_question question;
    if (!ob_nvml_question_from(index, request->parts, &question))
        return ob_nvml_exchange(index, request, reply);
    const answer *known = find(cache, &question);
    if (known != NULL && ob_nvml_answer_locally())
        return replay(known, request, reply);
    batch.questions.each[0] = question;
    batch.questions.count = 1;
    ob_nvml_foresee_after(&question, cache->gpus, &batch.questions);
    return exchange_with_batch(cache, index, request, reply);
}

nvmlReturn_t ob_nvml_cache_initialize(size_t server, size_t index, ob_nvml_message *request, ob_nvml_message *reply)
{
    batch.questions.count = 0;
    ob_nvml_foresee_after_init(&batch.questions);
    return exchange_with_batch(&caches[server], index, request, reply);
}
