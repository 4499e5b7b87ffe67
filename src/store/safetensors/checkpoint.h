/* A checkpoint as Hugging Face lays it out: one safetensors file, or shards named by an index. */
#pragma once

#include "store/safetensors/safetensors.h"

typedef struct ob_checkpoint_shard {
    char *path;
    ob_safetensors header;
} ob_checkpoint_shard;

typedef struct ob_checkpoint {
    ob_checkpoint_shard *shards;
    size_t count;
} ob_checkpoint;

/* `path` is a safetensors file, an index (*.json), or a folder with one of either. Reads every header, and checks that
 * index and shards agree. An index can name files only in or below its own folder; links there are followed, because
 * Hugging Face's cache is made of them. Free the checkpoint whatever the result. */
ob_status ob_checkpoint_read(const char *path, ob_checkpoint *checkpoint, ob_error *error);

void ob_checkpoint_free(ob_checkpoint *checkpoint);
