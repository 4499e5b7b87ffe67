#include "cudart/md2.h"

#include <string.h>

enum { BLOCK = OB_MD2_SIZE, ROUNDS = 18 };

/* The RFC's permutation, made from the digits of pi. */
static const uint8_t substitute[256] = {
    41,  46,  67,  201, 162, 216, 124, 1,   61,  54,  84,  161, 236, 240, 6,   19,  98,  167, 5,   243, 192, 199,
    115, 140, 152, 147, 43,  217, 188, 76,  130, 202, 30,  155, 87,  60,  253, 212, 224, 22,  103, 66,  111, 24,
    138, 23,  229, 18,  190, 78,  196, 214, 218, 158, 222, 73,  160, 251, 245, 142, 187, 47,  238, 122, 169, 104,
    121, 145, 21,  178, 7,   63,  148, 194, 16,  137, 11,  34,  95,  33,  128, 127, 93,  154, 90,  144, 50,  39,
    53,  62,  204, 231, 191, 247, 151, 3,   255, 25,  48,  179, 72,  165, 181, 209, 215, 94,  146, 42,  172, 86,
    170, 198, 79,  184, 56,  210, 150, 164, 125, 182, 118, 252, 107, 226, 156, 116, 4,   241, 69,  157, 112, 89,
    100, 113, 135, 32,  134, 91,  207, 101, 230, 45,  168, 2,   27,  96,  37,  173, 174, 176, 185, 246, 28,  70,
    97,  105, 52,  64,  126, 15,  85,  71,  163, 35,  221, 81,  175, 58,  195, 92,  249, 206, 186, 197, 234, 38,
    44,  83,  13,  110, 133, 40,  132, 9,   211, 223, 205, 244, 65,  129, 77,  82,  106, 220, 55,  200, 108, 193,
    171, 250, 36,  225, 123, 8,   12,  189, 177, 74,  120, 136, 149, 139, 227, 99,  232, 109, 233, 203, 213, 254,
    59,  0,   29,  57,  242, 239, 183, 14,  102, 88,  208, 228, 166, 119, 114, 248, 235, 117, 75,  10,  49,  68,
    80,  180, 143, 237, 31,  26,  219, 153, 141, 51,  159, 17,  131, 20};

static void absorb(uint8_t state[BLOCK], uint8_t checksum[BLOCK], const uint8_t block[BLOCK])
{
    uint8_t mixed[3 * BLOCK], last = checksum[BLOCK - 1];
    for (int i = 0; i < BLOCK; i++) {
        mixed[i] = state[i];
        mixed[BLOCK + i] = block[i];
        mixed[2 * BLOCK + i] = state[i] ^ block[i];
        last = checksum[i] ^= substitute[block[i] ^ last];
    }
    uint8_t carry = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t i = 0; i < sizeof mixed; i++)
            carry = mixed[i] ^= substitute[carry];
        carry = (uint8_t)(carry + round);
    }
    memcpy(state, mixed, BLOCK);
}

void ob_md2(const void *bytes, size_t size, uint8_t digest[OB_MD2_SIZE])
{
    const uint8_t *at = bytes;
    uint8_t state[BLOCK] = {0}, checksum[BLOCK] = {0}, block[BLOCK];
    for (; size >= BLOCK; at += BLOCK, size -= BLOCK)
        absorb(state, checksum, at);
    memset(block, (int)(BLOCK - size), BLOCK);
    memcpy(block, at, size);
    absorb(state, checksum, block);
    memcpy(block, checksum, BLOCK);
    absorb(state, checksum, block);
    memcpy(digest, state, BLOCK);
}
