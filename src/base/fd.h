/* Descriptor chores that survive signals. A deadline is a time on `ob_now`'s clock. */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define OB_NO_DEADLINE INT64_MAX

/* Moves `fd` above 2, where a program that closed its stdout would print into it. Passes -1 through. */
int ob_fd_above_stdio(int fd);

/* As `poll`; 0 once the deadline has passed. */
int ob_fd_poll(struct pollfd *fds, size_t count, int64_t deadline);

/* All of `size` bytes through a socket. OB_OK, OB_CLOSED or OB_TIMED_OUT. After a send says OB_CLOSED the peer reads
 * the end, so that it does not wait for those bytes or take later ones for them. */
ob_status ob_fd_send(int socket, const void *bytes, size_t size, int64_t deadline);
ob_status ob_fd_receive(int socket, void *bytes, size_t size, int64_t deadline);

/* All of `size` bytes to a file, pipe or terminal. Sets errno on failure. */
bool ob_fd_write(int fd, const void *bytes, size_t size);

/* Reads until the end of the file or `capacity` bytes. Returns the count, or -1 with errno set. */
ptrdiff_t ob_fd_read(int fd, void *bytes, size_t capacity);

/* The same from the start of the file at `path`. */
ptrdiff_t ob_fd_read_file(const char *path, void *bytes, size_t capacity);

/* Closes every descriptor from `first` up. Async-signal-safe. */
void ob_fd_close_from(int first);

/* One short note through a local socket, with a descriptor or -1. Neither blocks. */
bool ob_fd_send_note(int socket, const void *note, size_t size, int attached);
bool ob_fd_receive_note(int socket, void *note, size_t size, int *attached);
