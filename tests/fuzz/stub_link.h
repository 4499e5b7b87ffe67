/* A real link with no wire and no thread. What is sent on it is dropped, and what arrives is the fuzzer's to say. */
#pragma once

#include "fuzz.h"
#include "link/engine.h"

typedef struct fuzz_peer {
    void (*speak)(ob_link *link);     /* when a poll finds nothing. It may deliver a message, or stop the link */
    void (*hear)(fuzz_input message); /* on any thread that sends. May be null */
} fuzz_peer;

/* All stub links of a process have the peer that was given last. */
ob_link *fuzz_link_new(fuzz_peer peer);

/* With a tag, it arrives as a large message does, and so may be placed. It holds at most one frame's bytes. */
void fuzz_link_deliver(ob_link *link, fuzz_input message, uint64_t tag);

/* A tape is a row of messages, each after its 16-bit size. */
void fuzz_tape_add(ob_buffer *tape, fuzz_input message);
fuzz_input fuzz_tape_next(fuzz_input *tape);

/* The tape that `fuzz_link_play` delivers from. At its end, or at an empty message, the link stops. */
extern fuzz_input fuzz_tape;
void fuzz_link_play(ob_link *link);

/* Writes what is read from this real link, and from one more at most, to the file `fd` as a tape. Unless
 * `may_read` is null, a poll finds nothing when it says no. */
void fuzz_link_record(ob_link *link, int fd, bool (*may_read)(void));
