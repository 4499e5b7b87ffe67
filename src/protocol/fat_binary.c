#include "protocol/fat_binary.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "base/compiler.h"
#include "content/lz4.h"
#include "protocol/image.h"

/* No header of NVIDIA's describes an entry. This is what the tools of CUDA 11 to 13 write. */
typedef struct entry_head {
    uint16_t kind, version;
    uint32_t head_size;
    uint64_t payload_size;
    uint32_t compressed_size, options_offset;
    uint16_t code_minor, code_major;
    uint32_t architecture, name_offset, name_size;
    uint64_t flags, key, plain_size;
} entry_head;

enum { FAT_BINARY_VERSION = 1, ENTRY_VERSION = 0x101, CUBIN_MAJOR = 1, NEWEST_CUBIN_MINOR = 8 };
enum { PTX = 1, CUBIN = 2, LTO_IR = 8 };
enum {
    FLAG_64_BIT = 1,
    FLAG_LZ4 = 1 << 13,
    FLAG_ZSTD = 1 << 15,
    COMPRESSION_FLAGS = 0x1f000,
    FLAG_SPECIFIC = 1 << 20, /* sm_90a */
    FLAG_FAMILY = 1 << 21,   /* sm_100f */
    /* The rest give the producer and the host's system. */
    KNOWN_FLAGS = FLAG_64_BIT | FLAG_SPECIFIC | FLAG_FAMILY | 0x7e | COMPRESSION_FLAGS | 1 << 24,
};
enum { FIRST_BLACKWELL = 100, OLD_NAME_OF_110 = 101 };

typedef struct entry {
    entry_head head;
    const uint8_t *bytes;
    size_t size;
} entry;

typedef struct entries {
    const uint8_t *at, *end;
} entries;

/* What a fat binary holds for one GPU. */
typedef struct offer {
    unsigned gpu;
    unsigned nearest_cubin; /* the highest architecture that surely runs, or zero */
    bool may_have_code;
} offer;

typedef struct survey {
    entries all;
    offer offers[OB_MAX_DEVICES];
    entry smallest[LTO_IR + 1]; /* by kind */
} survey;

/* False at the end, and at an entry that is not understood. */
static bool take_entry(entries *rest, entry *next)
{
    const entry_head *head = &next->head;
    size_t left = (size_t)(rest->end - rest->at);
    if (left < sizeof *head)
        return false;
    memcpy(&next->head, rest->at, sizeof *head);
    if ((head->kind != PTX && head->kind != CUBIN && head->kind != LTO_IR) || head->version != ENTRY_VERSION ||
        (head->flags & ~(uint64_t)KNOWN_FLAGS) != 0 || (head->flags & FLAG_64_BIT) == 0 || head->architecture == 0 ||
        head->head_size < sizeof *head || head->head_size > left || head->payload_size > left - head->head_size ||
        (head->kind == CUBIN && (head->code_major != CUBIN_MAJOR || head->code_minor > NEWEST_CUBIN_MINOR)))
        return false;
    next->bytes = rest->at;
    next->size = head->head_size + head->payload_size;
    rest->at += next->size;
    return next->size % sizeof(uint64_t) == 0; /* or those behind it would lose their alignment */
}

static unsigned major_of(unsigned architecture)
{
    return architecture == OLD_NAME_OF_110 ? 11 : architecture / 10;
}

static bool may_run(const entry_head *code, unsigned gpu)
{
    unsigned architecture = code->architecture;
    /* From Blackwell on, a cubin carries a form from which the driver can finish code for another GPU. */
    if (code->kind == CUBIN && architecture >= FIRST_BLACKWELL && gpu >= FIRST_BLACKWELL)
        return true;
    bool is_bound = code->kind == CUBIN || (code->flags & (FLAG_SPECIFIC | FLAG_FAMILY)) != 0;
    return architecture <= gpu && (!is_bound || major_of(architecture) == major_of(gpu));
}

/* Cubins run on later GPUs of their major version, but Jetson's and the others' do not mix. */
static bool surely_runs(const entry_head *code, unsigned gpu)
{
    unsigned architecture = code->architecture;
    bool is_plain = (code->flags & (FLAG_SPECIFIC | FLAG_FAMILY)) == 0;
    return code->kind == CUBIN && (architecture == gpu || (is_plain && architecture == 86 && gpu == 89));
}

static bool may_be_chosen(const entry_head *code, const offer *offered, bool keep_alternatives)
{
    if (!may_run(code, offered->gpu) || keep_alternatives)
        return may_run(code, offered->gpu);
    if (offered->nearest_cubin == offered->gpu)
        return surely_runs(code, offered->gpu);
    return code->kind != CUBIN || code->architecture >= offered->nearest_cubin;
}

static bool take_survey(const uint8_t *image, size_t size, const ob_code_targets *targets, survey *found)
{
    ob_fat_binary_head head;
    if (targets->count == 0 || size < sizeof head || !ob_image_is_fat(image))
        return false;
    memcpy(&head, image, sizeof head);
    if (head.version != FAT_BINARY_VERSION || head.head_size != sizeof head || head.payload_size > size - sizeof head)
        return false;
    *found = (survey){.all = {image + sizeof head, image + sizeof head + head.payload_size}};
    for (unsigned i = 0; i < targets->count; i++)
        found->offers[i].gpu = targets->architectures[i];
    entry each;
    for (entries rest = found->all; rest.at != rest.end;) {
        if (!take_entry(&rest, &each))
            return false;
        entry *smallest = &found->smallest[each.head.kind];
        if (smallest->bytes == NULL || each.size < smallest->size)
            *smallest = each;
        for (offer *offered = found->offers; offered < found->offers + targets->count; offered++) {
            offered->may_have_code |= may_run(&each.head, offered->gpu);
            if (surely_runs(&each.head, offered->gpu))
                offered->nearest_cubin = (unsigned)ob_max(offered->nearest_cubin, each.head.architecture);
        }
    }
    return true;
}

/* For a GPU that nothing fits, one entry of each kind stays, so that the driver refuses it for the same reason. */
static bool is_kept(const entry *code, const survey *found, const ob_code_targets *targets)
{
    for (const offer *offered = found->offers; offered < found->offers + targets->count; offered++)
        if (offered->may_have_code ? may_be_chosen(&code->head, offered, targets->keep_alternatives)
                                   : code->bytes == found->smallest[code->head.kind].bytes)
            return true;
    return false;
}

size_t ob_fat_binary_trim(const void *image, size_t size, const ob_code_targets *targets, uint8_t *to)
{
    survey found;
    if (!take_survey(image, size, targets, &found))
        return 0;
    ob_fat_binary_head head;
    memcpy(&head, image, sizeof head);
    size_t kept = 0;
    entry each;
    for (entries rest = found.all; take_entry(&rest, &each);) {
        if (!is_kept(&each, &found, targets))
            continue;
        if (to != NULL)
            memcpy(to + sizeof head + kept, each.bytes, each.size);
        kept += each.size;
    }
    if (kept == head.payload_size)
        return 0;
    head.payload_size = kept;
    if (to != NULL)
        memcpy(to, &head, sizeof head);
    return sizeof head + kept;
}

bool ob_fat_binary_is_ready(const void *image, size_t size, const ob_code_targets *targets)
{
    survey found;
    bool is_ready = !targets->keep_alternatives && take_survey(image, size, targets, &found);
    for (unsigned i = 0; is_ready && i < targets->count; i++)
        is_ready = found.offers[i].nearest_cubin == found.offers[i].gpu;
    return is_ready;
}

/* False if it has none or several, or a head whose parts lie outside it. */
static bool find_cubin(const void *image, size_t size, unsigned architecture, entry *cubin)
{
    survey found;
    if (!take_survey(image, size, &(ob_code_targets){1, {architecture}, false}, &found))
        return false;
    unsigned count = 0;
    entry each;
    for (entries rest = found.all; take_entry(&rest, &each);) {
        if (each.head.kind == CUBIN && each.head.architecture == architecture) {
            *cubin = each;
            count++;
        }
    }
    const entry_head *head = &cubin->head;
    return count == 1 && head->key == 0 && head->compressed_size <= head->payload_size &&
           head->options_offset < head->head_size && (uint64_t)head->name_offset + head->name_size <= head->head_size;
}

/* Null if it cannot be unpacked. What the caller must free is left in `*unpacked`. */
static const uint8_t *unpack(const entry *code, size_t largest, size_t *size, uint8_t **unpacked)
{
    const entry_head *head = &code->head;
    const uint8_t *payload = code->bytes + head->head_size;
    uint64_t compression = head->flags & COMPRESSION_FLAGS;
    *size = compression == 0 ? head->payload_size : head->plain_size;
    *unpacked = NULL;
    if (compression == 0)
        return payload;
    uint8_t *plain = *size - 1 < largest && head->compressed_size <= head->payload_size ? malloc(*size) : NULL;
    bool is_unpacked =
        plain != NULL && (compression == FLAG_ZSTD
                              ? ZSTD_decompress(plain, *size, payload, head->compressed_size) == *size
                              : compression == FLAG_LZ4 && ob_lz4_unpack(payload, head->compressed_size, plain, *size));
    *unpacked = plain;
    return is_unpacked ? plain : NULL;
}

static ob_cubin *read_entry(const entry *cubin, size_t largest)
{
    size_t size;
    uint8_t *unpacked;
    const uint8_t *plain = unpack(cubin, largest, &size, &unpacked);
    ob_cubin *read = plain != NULL ? ob_cubin_read(plain, size) : NULL;
    free(unpacked);
    return read;
}

ob_cubin *ob_image_read_cubin(const void *image, size_t size, unsigned architecture, size_t largest)
{
    entry found;
    ob_cubin *cubin =
        find_cubin(image, size, architecture, &found) ? read_entry(&found, largest) : ob_cubin_read(image, size);
    if (cubin == NULL || cubin->architecture == architecture)
        return cubin;
    ob_cubin_free(cubin);
    return NULL;
}

bool ob_fat_binary_visit(const void *image, size_t size, const ob_code_targets *targets,
                         void (*visit)(void *argument, const uint8_t *code, size_t size), void *argument)
{
    survey found;
    if (!take_survey(image, size, targets, &found))
        return false;
    bool has_ir = false, has_code = false, is_whole = true;
    entry each;
    for (entries rest = found.all; is_whole && take_entry(&rest, &each);) {
        if (!is_kept(&each, &found, targets))
            continue;
        *(each.head.kind == LTO_IR ? &has_ir : &has_code) = true;
        if (each.head.kind == LTO_IR)
            continue;
        size_t plain_size;
        uint8_t *unpacked;
        const uint8_t *plain = unpack(&each, OB_MAX_COMMAND, &plain_size, &unpacked);
        if ((is_whole = plain != NULL))
            visit(argument, plain, plain_size);
        free(unpacked);
    }
    return is_whole && (has_code || !has_ir);
}
