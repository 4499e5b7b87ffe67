#include "client/several/flags.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/table.h"
#include "client/memory/exchange.h"
#include "client/memory/mirror.h"
#include "client/several/order.h"

enum { FLAGS = 1024, BOARD_STRIDE = 64 << 10 }; /* a whole number of pages on any machine */

struct ob_flag {
    struct board *board;
    struct ob_flag *next_free;
    _Atomic uint32_t *word;
};

/* One for each context, whose registration it shares the life of. */
typedef struct board {
    ob_session *session;
    _Atomic uint32_t *words;
    ob_flag *first_free, flags[FLAGS];
} board;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t raised = PTHREAD_COND_INITIALIZER;
static ob_table boards;

static board *add_board(const ob_context *context)
{
    uint64_t offset = OB_FLAGS_OFFSET + boards.count * BOARD_STRIDE;
    void *words = ob_pointer_to(context->session->window.start + offset);
    board *made = offset < OB_HOST_ZONE ? calloc(1, sizeof *made) : NULL;
    if (made == NULL || !ob_window_map(ob_handle_of(words), BOARD_STRIDE) ||
        !ob_table_put(&boards, context->node.id, made)) {
        free(made);
        return NULL;
    }
    made->session = context->session;
    made->words = words;
    for (size_t i = 0; i < FLAGS; i++) {
        made->flags[i] = (ob_flag){made, made->first_free, &made->words[i]};
        made->first_free = &made->flags[i];
    }
    return made;
}

CUresult ob_flag_take(ob_flag **flag)
{
    const ob_context *context = ob_this_thread->current;
    pthread_mutex_lock(&lock);
    board *found = ob_table_get(&boards, context->node.id);
    found = found != NULL ? found : add_board(context);
    pthread_mutex_unlock(&lock);
    if (found == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    /* Each time, since a reset ends the registration. */
    CUresult result = cuMemHostRegister_v2((void *)found->words, FLAGS * sizeof(uint32_t), 0);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        return result;
    pthread_mutex_lock(&lock);
    while (found->first_free == NULL)
        pthread_cond_wait(&raised, &lock);
    *flag = found->first_free;
    found->first_free = (*flag)->next_free;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

ob_flag_terms ob_flag_terms_of(const ob_flag *flag)
{
    return (ob_flag_terms){ob_handle_of((void *)flag->word), *flag->word + 1};
}

static void pass_on_failure(ob_session *from, ob_session *to, CUresult failure)
{
    static _Atomic bool said[OB_MAX_SERVERS][OB_MAX_SERVERS];
    ob_failure_announce(to, NULL, failure);
    if (!atomic_exchange(&said[from->number][to->number], true))
        ob_log("work on %s was waiting for work on %s, which failed (%s)", to->connection.server,
               from->connection.server, ob_result_name(failure));
}

void ob_flag_raise(void *argument, ob_session *session, CUresult outcome)
{
    ob_flag *flag = argument;
    board *owner = flag->board;
    if (outcome != CUDA_SUCCESS)
        pass_on_failure(session, owner->session, outcome);
    ++*flag->word;
    ob_exchange_publish(owner->session, false);
    pthread_mutex_lock(&lock);
    flag->next_free = owner->first_free;
    owner->first_free = flag;
    pthread_cond_broadcast(&raised);
    pthread_mutex_unlock(&lock);
}
