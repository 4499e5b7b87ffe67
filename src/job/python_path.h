/* Tells a Python program's own files from those of its libraries. */
#pragma once

#include <string.h>

#include "base/compiler.h"

/* The part of `path` below the folder of installed packages or of the standard library; null for the program's own. */
static inline const char *ob_python_path_in_library(const char *path)
{
    static const char *const folders[] = {"/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3",
                                          "/lib/outboard/python/"};
    for (size_t i = 0; i < OB_COUNT(folders); i++) {
        const char *folder = strstr(path, folders[i]);
        const char *end = folder != NULL ? strchr(folder + strlen(folders[i]) - 1, '/') : NULL;
        if (end != NULL)
            return end + 1;
    }
    return strncmp(path, "<frozen ", strlen("<frozen ")) == 0 ? path : NULL;
}
