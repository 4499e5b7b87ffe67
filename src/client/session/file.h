/* Files that the program names are on this machine, so their bytes travel in place of the name. */
#pragma once

#include "base/buffer.h"
#include "generated/calls.h"

/* Reads a whole file into an empty buffer, and puts a NUL after its `contents->size` bytes. */
CUresult ob_file_read(const char *path, ob_buffer *contents);
