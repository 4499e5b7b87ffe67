#include "protocol/image.h"

#include <elf.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define FAT_BINARY_MAGIC "\x50\xed\x55\xba"

/* Raises `*end` to cover a part of the image. False if that part passes `limit`. */
static bool cover(size_t *end, uint64_t offset, uint64_t size, size_t limit)
{
    if (offset > limit || size > limit - offset)
        return false;
    if (offset + size > *end)
        *end = offset + size;
    return true;
}

static size_t fat_binary_size(const uint8_t *image, size_t limit)
{
    ob_fat_binary_head head;
    size_t end = 0;
    if (!cover(&end, 0, sizeof head, limit))
        return 0;
    memcpy(&head, image, sizeof head);
    return cover(&end, head.head_size, head.payload_size, limit) ? end : 0;
}

static size_t cubin_size(const uint8_t *image, size_t limit)
{
    Elf64_Ehdr head;
    Elf64_Shdr section;
    size_t end = 0;
    if (!cover(&end, 0, sizeof head, limit))
        return 0;
    memcpy(&head, image, sizeof head);

    uint64_t sections = head.e_shnum;
    if (sections == 0 && head.e_shoff != 0) { /* too many for the header: the count is in section zero */
        if (!cover(&end, head.e_shoff, sizeof section, limit))
            return 0;
        memcpy(&section, image + head.e_shoff, sizeof section);
        sections = (uint32_t)section.sh_size;
    }
    if (!cover(&end, head.e_phoff, (uint64_t)head.e_phnum * head.e_phentsize, limit) ||
        !cover(&end, head.e_shoff, sections * sizeof section, limit))
        return 0;

    /* NVIDIA's own section types for shared, local and global variables have a size but no bytes in the file. They lie
     * before the section table, as all sections of a linked cubin do, so only the standard types can raise the end. */
    for (uint64_t i = 1; i < sections; i++) {
        memcpy(&section, image + head.e_shoff + i * sizeof section, sizeof section);
        bool has_bytes = section.sh_type != SHT_NOBITS && (section.sh_type < SHT_LOPROC || section.sh_offset >= end);
        if (has_bytes && !cover(&end, section.sh_offset, section.sh_size, limit))
            return 0;
    }
    return end;
}

size_t ob_image_size(const void *image, size_t limit)
{
    /* strncmp, because text may end before four bytes. */
    if (limit >= SELFMAG && strncmp(image, FAT_BINARY_MAGIC, SELFMAG) == 0)
        return fat_binary_size(image, limit);
    if (limit >= SELFMAG && strncmp(image, ELFMAG, SELFMAG) == 0)
        return cubin_size(image, limit);
    const int32_t wrapper = OB_WRAPPER_MAGIC; /* it holds pointers, which the driver would follow */
    if (limit >= sizeof wrapper && strncmp(image, (const char *)&wrapper, sizeof wrapper) == 0)
        return 0;
    size_t length = strnlen(image, limit);
    return length < limit ? length + 1 : 0;
}

bool ob_image_is_fat(const void *image)
{
    return strncmp(image, FAT_BINARY_MAGIC, strlen(FAT_BINARY_MAGIC)) == 0;
}
