/* Carries a box between the client's memory and the worker's, in pieces. The caller holds the client's lock. */
#pragma once

#include "client/transfer/copy.h"

typedef struct ob_box_copy {
    ob_box box;
    ob_box_call kind;
    ob_stream *stream;
    ob_place to, from; /* of the first byte; an array is a worker's place with no address */
    ob_how how;
} ob_box_copy;

CUresult ob_box_upload(ob_thread *thread, const ob_box_copy *copy);

/* `*pending` counts the pieces that have yet to land. */
CUresult ob_box_download(ob_thread *thread, const ob_box_copy *copy, _Atomic unsigned *pending);

/* Copies between two ends in the client's memory, at once. Needs no lock. */
void ob_box_move(const ob_box *box);
