/* A cost model for large copies: it estimates whether hashing or compressing a piece gets it there sooner than sending
 * it as it is, on this link and this machine. Rates are in bytes a second. */
#pragma once

#include "content/codec.h"
#include "content/link_meter.h"

/* What the estimates go by. */
typedef struct ob_transfer_facts {
    size_t size;                 /* of the piece */
    size_t total;                /* of the copy that it is part of */
    double link_rate;            /* zero if not known */
    unsigned senders, receivers; /* threads that can work on pieces at each end */
} ob_transfer_facts;

/* The rules, given the rate of one thread. */
bool ob_cost_hashing_wins(const ob_transfer_facts *facts, double hash_rate);
bool ob_cost_packing_wins(const ob_transfer_facts *facts, double pack_rate, double ratio);

/* The rest go by what this process has measured of itself, and add to that. Any thread may call them. */

bool ob_cost_should_hash(const ob_transfer_facts *facts);
void ob_cost_note_hashed(size_t size, int64_t nanoseconds);

/* False if no bytes at all would be worth compressing. Costs next to nothing. */
bool ob_cost_may_pack(const ob_transfer_facts *facts);

/* The packing that wins for these bytes, judged by a sample. */
ob_packing ob_cost_choose_packing(ob_codec *codec, const ob_transfer_facts *facts, const uint8_t *bytes);

/* Packs into `to` if that wins, and then sets `*packed_size`. */
ob_packing ob_cost_pack(ob_codec *codec, const ob_transfer_facts *facts, const uint8_t *bytes, uint8_t *to,
                        size_t *packed_size);
