// Pointers stored inside managed memory are valid on both sides: a kernel follows links the host made,
// and the host follows links the kernel made.
#include "check.h"
#include "kernels/managed_nested_pointers.cuh"

int main()
{
    const uint32_t NODES = 8;
    List *list;
    OK(cudaMallocManaged(&list, sizeof *list));
    list->head = nullptr;
    for (uint32_t id = NODES; id-- > 0;) {
        Node *n;
        uint32_t *values, count = 1 + id * 1500;
        OK(cudaMallocManaged(&n, sizeof *n));
        OK(cudaMallocManaged(&values, count * 4));
        *n = Node{list->head, values, count, id};
        list->head = n;
    }
    for (uint32_t round = 1; round <= 3; round++) {
        for (Node *n = list->head; n; n = n->next)
            host_fill(n->values, n->count, round * 100 + n->id);
        bump_and_reverse<<<1, 1>>>(list);
        OK(cudaDeviceSynchronize());
        Node *n = list->head;
        REQUIRE(n && list->last_word == n->values + n->count - 1, "pointer computed by the kernel is wrong");
        for (uint32_t k = 0; k < NODES; k++, n = n->next) {
            REQUIRE(n && n->id == (round % 2 ? NODES - 1 - k : k), "round %u: link %u is wrong", round, k);
            EXPECT_PATTERN(n->values, n->count, round * 100 + n->id, 1, "nested array");
        }
        REQUIRE(!n, "list does not end");
    }
    return pass();
}
