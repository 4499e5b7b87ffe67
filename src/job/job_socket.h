/* The local socket on which a job's processes reach its monitor. OUTBOARD_JOB holds its abstract name. */
#pragma once

#include "job/dial.h"
#include "job/job.h"

typedef enum ob_job_note_kind {
    /* Comes with the file that holds the process's counters. The process keeps a POSIX lock on that file: a child of
     * `fork` never inherits one, and `exec` or any kind of death releases it. */
    OB_JOB_ENROL = 1,
    /* Answered with the `ob_job_counters` of all processes so far, added up. */
    OB_JOB_TOTAL = 2,
} ob_job_note_kind;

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
