/* The way of a leaving worker's records: straight to the other server, or through the client. */
#pragma once

#include "link/link.h"
#include "server/handover/record.h"

/* For the attempt that `begin` starts. Returns whether its route works. */
bool ob_outlet_open(ob_link *client, const ob_move_order *begin);
void ob_outlet_close(void);

/* From the thread that reads: the client has passed a record on, or has given the attempt up. */
void ob_outlet_note_taken(uint64_t attempt);
void ob_outlet_cancel(uint64_t attempt);

/* Sends bytes of a record that `ob_outlet_send` will end. */
ob_status ob_outlet_send_start(ob_record_kind kind, const void *bytes, size_t size, bool may_be_cached,
                               ob_error *error);

/* Sends the draft, and frees it. */
ob_status ob_outlet_send(ob_record_kind kind, ob_draft *draft, ob_error *error);

/* A record of a word and up to OB_MOVE_PIECE bytes. Several threads may send these at once. */
ob_status ob_outlet_send_piece(ob_record_kind kind, uint64_t address, const void *bytes, size_t size, ob_error *error);

/* Fails if the attempt has been given up. */
ob_status ob_outlet_check(ob_error *error);

/* Returns the bytes sent since the last call. */
uint64_t ob_outlet_take_count(void);
