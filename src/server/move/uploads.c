#include "server/move/uploads.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/sorted.h"
#include "protocol/cuda/move.h"
#include "protocol/cuda/parcel.h"

/* Each place costs a read of its own in every round. */
enum { SMALLEST = 64 << 10 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_sorted by_end;
static size_t count;

void ob_uploads_note(uint64_t address, size_t size)
{
    if (size < SMALLEST || size > OB_MOVE_PIECE || address > UINT64_MAX / 2)
        return;
    pthread_mutex_lock(&lock);
    for (ob_upload_place *old; (old = ob_sorted_above(&by_end, address)) != NULL && old->start < address + size;
         free(old)) {
        ob_sorted_remove(&by_end, old->end);
        count--;
    }
    ob_upload_place *added = count < OB_MAX_HOLDINGS ? malloc(sizeof *added) : NULL;
    if (added != NULL && ob_sorted_add(&by_end, address + size, added)) {
        *added = (ob_upload_place){address, address + size};
        count++;
    } else {
        free(added);
    }
    pthread_mutex_unlock(&lock);
}

ob_upload_place ob_uploads_from(uint64_t address)
{
    pthread_mutex_lock(&lock);
    const ob_upload_place *next = ob_sorted_above(&by_end, address);
    if (next != NULL && next->start < address)
        next = ob_sorted_above(&by_end, next->end);
    ob_upload_place found = next != NULL ? *next : (ob_upload_place){0};
    pthread_mutex_unlock(&lock);
    return found;
}
