/* Files that a subcommand writes for other programs to read. */
#pragma once

#include <stdio.h>

#include "job/key.h"

/* Refuses early a path that could not be written, or that is the key file. Changes nothing. */
ob_status ob_output_file_check(const char *path, const ob_key *key, ob_error *error);

/* A regular file appears whole or not at all. Links, pipes and devices are written through. */
ob_status ob_output_file_write(const char *path, const char *text, ob_error *error);

/* The same for what `print` prints, which returns whether it could. It may be called twice. */
ob_status ob_output_file_print(const char *path, bool (*print)(FILE *to, void *argument), void *argument,
                               ob_error *error);

/* Removes `path` if it is a regular file. */
void ob_output_file_remove(const char *path);
