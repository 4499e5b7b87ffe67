/* A backend of `--via` (ssh, Slurm or Kubernetes) knows how to run a shell script next to a GPU, with the script's
 * stdin and stdout led here. A plan is what it has made of the user's flags. */
#pragma once

#include "cli/options/flags.h"
#include "cli/via/words.h"
#include "job/environment.h"
#include "link/core/address.h"

typedef struct ob_plan {
    const struct ob_backend *backend;
    ob_words options, serve_options;
    unsigned gpus;
    char place[OB_MAX_HOST + 32]; /* for messages */
    char user[OB_MAX_HOST];       /* ssh */
    ob_address host;              /* ssh */
    char pod[32];                 /* Kubernetes */
    bool wants_direct;
    char direct_host[OB_MAX_HOST]; /* empty: the address on which the server says that it listens */
} ob_plan;

typedef struct ob_backend {
    const char *name, *program;
    bool can_redial; /* the server outlives the program, and a second one reaches the same machine */
    bool may_prompt; /* the first one needs the terminal */

    /* Checks what follows "NAME://", which is null if only the name was given. */
    ob_status (*plan)(ob_plan *plan, const char *rest, ob_error *error);

    /* May be null. Runs in the program's process, just before it is executed. */
    void (*tidy_environment)(void);

    /* May be null. Runs before the first command, and gives up when `cancel` becomes readable. */
    ob_status (*prepare)(const ob_plan *plan, int cancel, ob_error *error);

    /* `script` is one line with no single quote, backslash or exclamation mark, so every login shell can quote it. */
    void (*command)(const ob_plan *plan, const char *script, bool is_redial, ob_words *command);

    /* May be null. Undoes `prepare`, even one that failed. False if it could not. */
    bool (*clean_up)(const ob_plan *plan);
} ob_backend;

extern const ob_backend ob_backend_ssh, ob_backend_slurm, ob_backend_kubernetes;
