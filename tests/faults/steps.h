/* What the two clients share: their arguments are steps, and their exit status says how those went. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_GAVE_UP = 3, EXIT_WRONG = 4, ATTEMPTS = 2 };

typedef struct step {
    const char *name;
    bool (*take)(void);
} step;

/* A step that fails is taken once more, as a program that recovers would. */
static inline bool take_step(const step *known, const char *name)
{
    while (known->name != NULL && strcmp(known->name, name) != 0)
        known++;
    if (known->name == NULL) {
        fprintf(stderr, "no step is named %s\n", name);
        exit(EXIT_FAILURE);
    }
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        if (known->take()) {
            printf("did %s\n", name);
            return true;
        }
    }
    return false;
}

/* Both lists end with a null name. The steps that follow `loop` are repeated until one fails. */
static inline int take_steps(const step *known, char **names)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (char **loop = NULL; *names != NULL; names = names[1] == NULL && loop != NULL ? loop : names + 1) {
        if (strcmp(*names, "loop") == 0)
            loop = names + 1;
        else if (!take_step(known, *names))
            return EXIT_GAVE_UP;
    }
    return EXIT_SUCCESS;
}
