/* The local socket on which a job's processes reach its monitor. OUTBOARD_JOB holds its abstract name. */
#pragma once

#include <sys/types.h>

#include "base/buffer.h"
#include "job/dial.h"
#include "job/job.h"

typedef enum ob_job_note_kind {
    /* Comes with the file that holds the process's counters. The process keeps a POSIX lock on that file: a child of
     * `fork` never inherits one, and `exec` or any kind of death releases it. */
    OB_JOB_ENROL = 1,
    /* Answered with the `ob_job_counters` of all processes so far, added up. */
    OB_JOB_TOTAL = 2,
    /* The sender is about to end. If it is the job's command, the monitor writes any closing line now, so that the line
     * comes before the shell's prompt. The sender waits until the monitor closes the socket. */
    OB_JOB_ENDING = 3,
    /* The same, from cpu_only.py. In place of the rest of a note, text follows: why the sender could not use CUDA. */
    OB_JOB_REMARK = 4,
} ob_job_note_kind;

enum { OB_JOB_MAX_REMARK = 512 };

/* A job that has lost less to the link never has a closing line about that. */
#define OB_JOB_NOTABLE_LOSS (10 * OB_SECOND)

/* One for each connection. */
typedef struct ob_job_note {
    uint32_t kind;
    ob_pass pass;
} ob_job_note;

typedef struct ob_job_name {
    char text[64];
} ob_job_name;

/* These return a socket, or -1. Both ends insist that the other belongs to the same user. */
int ob_job_socket_listen(ob_job_name *name);
int ob_job_socket_accept(int listener);
int ob_job_socket_connect(const char *name);

/* `attached` is a descriptor, or -1. */
bool ob_job_socket_send(int socket, const ob_job_note *note, int attached);
bool ob_job_socket_receive(int socket, ob_job_note *note, int *attached);

/* False, having read nothing, if the note is of another kind. */
bool ob_job_socket_receive_remark(int socket, char text[OB_JOB_MAX_REMARK]);

void ob_job_socket_announce_end(const char *name);

/* The process that connected, or that listened; zero if not known. */
pid_t ob_job_socket_peer(int socket);

/* A second socket, named after the calling process, is for those of its descendants that have lost OUTBOARD_JOB. */
int ob_job_socket_listen_for_descendants(void);

/* Accepts one, and sends it this process's OUTBOARD_ variables if it descends from `owner`. */
void ob_job_socket_give_settings(int listener, pid_t owner);

/* Gets those of the nearest job around this process, each with its zero. False if there is none. */
bool ob_job_socket_fetch_settings(ob_buffer *entries);
