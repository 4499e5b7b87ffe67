// The device side of cases/managed_nested_pointers.cu.
#pragma once

#include "kernel.cuh"

struct Node {
    Node *next;
    uint32_t *values;
    uint32_t count, id;
};
struct List {
    Node *head;
    uint32_t *last_word;
};

KERNEL bump_and_reverse(List *list)
{
    Node *reversed = nullptr;
    for (Node *n = list->head, *next; n; n = next) {
        for (uint32_t i = 0; i < n->count; i++)
            n->values[i] += 1;
        list->last_word = n->values + n->count - 1;
        next = n->next;
        n->next = reversed;
        reversed = n;
    }
    list->head = reversed;
}
TEST_KERNEL(bump_and_reverse)
