/* The arithmetic of a send: assign, add, SGD and Adagrad. Each step is rounded as NumPy would round it, and float16
 * and bfloat16 are worked in float32. */
#pragma once

#include "store/message.h"

bool ob_rule_takes(const ob_rule *rule, ob_type type);

/* Of Adagrad's sums. */
ob_type ob_rule_state_type(ob_type type);

/* Sums the sources in order, and applies that to `size` bytes of weights. `state` is Adagrad's. */
void ob_rule_apply(const ob_rule *rule, ob_type type, void *weights, void *state, const uint8_t *const *sources,
                   size_t source_count, size_t size);
