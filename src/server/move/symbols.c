#include "server/move/symbols.h"

#include <ctype.h>
#include <elf.h>
#include <stdlib.h>

#include "protocol/image.h"

#define UNREADABLE "code in a form that the server cannot read"
#define USES_HEAP "kernels that call malloc"
#define POINTS_AT_FUNCTIONS "separately compiled code with pointers to device functions"

static void add_variable(ob_symbols *symbols, const char *name, size_t length)
{
    char *copy = strndup(name, length);
    if (copy != NULL)
        ob_draft_block(&symbols->variables, copy, strlen(copy) + 1);
    symbols->variables.has_failed |= copy == NULL;
    free(copy);
}

static void judge_import(ob_symbols *symbols, const char *name, size_t length)
{
    static const char *const allocators[] = {"malloc", "__nv_aligned_device_malloc_impl"};
    for (size_t i = 0; i < OB_COUNT(allocators); i++)
        if (length == strlen(allocators[i]) && memcmp(name, allocators[i], length) == 0)
            symbols->obstacle = USES_HEAP;
    if (length > strlen("__cudaCDP") && memcmp(name, "__cudaCDP", strlen("__cudaCDP")) == 0)
        symbols->obstacle = "kernels that call the CUDA runtime";
}

/* ---- Cubins ---- */

typedef struct cubin {
    const uint8_t *bytes;
    size_t size;
    Elf64_Ehdr head;
} cubin;

/* All zeroes if there is none. One whose bytes are not in the file has none. */
static Elf64_Shdr section_of(const cubin *file, size_t index)
{
    Elf64_Shdr section = {0};
    if (file->head.e_shoff < file->size && index < (file->size - file->head.e_shoff) / sizeof section)
        memcpy(&section, file->bytes + file->head.e_shoff + index * sizeof section, sizeof section);
    if (section.sh_offset > file->size || section.sh_size > file->size - section.sh_offset)
        section.sh_offset = section.sh_size = 0;
    return section;
}

static const char *string_in(const cubin *file, size_t table_index, size_t offset)
{
    Elf64_Shdr table = section_of(file, table_index);
    const char *start = (const char *)file->bytes + table.sh_offset;
    return offset < table.sh_size && memchr(start + offset, '\0', table.sh_size - offset) != NULL ? start + offset : "";
}

static const char *name_of(const cubin *file, Elf64_Shdr section)
{
    size_t names = file->head.e_shstrndx != SHN_XINDEX ? file->head.e_shstrndx : section_of(file, 0).sh_link;
    return string_in(file, names, section.sh_name);
}

static void read_symbol_table(ob_symbols *symbols, const cubin *file, Elf64_Shdr table)
{
    enum { STO_CUDA_MANAGED = 4 };
    for (size_t i = 0; i < table.sh_size / sizeof(Elf64_Sym); i++) {
        Elf64_Sym symbol;
        memcpy(&symbol, file->bytes + table.sh_offset + i * sizeof symbol, sizeof symbol);
        const char *name = string_in(file, table.sh_link, symbol.st_name);
        const char *place = symbol.st_shndx < SHN_LORESERVE ? name_of(file, section_of(file, symbol.st_shndx)) : "";
        bool may_be_variable = strncmp(place, ".nv.global", strlen(".nv.global")) == 0 ||
                               strcmp(place, ".nv.constant3") == 0 || symbol.st_shndx == SHN_XINDEX;
        unsigned type = ELF64_ST_TYPE(symbol.st_info);
        symbols->has_managed |= may_be_variable && (symbol.st_other & STO_CUDA_MANAGED) != 0;
        if (symbol.st_shndx == SHN_UNDEF)
            judge_import(symbols, name, strlen(name));
        else if (may_be_variable && type != STT_SECTION && type != STT_FUNC && symbol.st_size > 0)
            add_variable(symbols, name, strlen(name));
    }
}

/* The call graph is pairs of symbols, in parts that each begin with a negative mark. Code that was compiled as a whole
 * lists no function whose address is taken: its pointers are indexes, which mean the same anywhere. */
static bool takes_addresses(const cubin *file, Elf64_Shdr graph)
{
    enum { ADDRESSES_TAKEN = -2 };
    int32_t part = 0;
    for (size_t i = 0; i < graph.sh_size / sizeof(int32_t[2]); i++) {
        int32_t pair[2];
        memcpy(pair, file->bytes + graph.sh_offset + i * sizeof pair, sizeof pair);
        if (pair[0] == 0 && pair[1] < 0)
            part = pair[1];
        else if (part == ADDRESSES_TAKEN)
            return true;
    }
    return false;
}

static void read_cubin(ob_symbols *symbols, cubin file)
{
    memcpy(&file.head, file.bytes, sizeof file.head);
    size_t count = file.head.e_shnum != 0 ? file.head.e_shnum : section_of(&file, 0).sh_size;
    bool has_table = false;
    for (size_t i = 0; i < ob_min(count, file.size / sizeof(Elf64_Shdr)); i++) {
        Elf64_Shdr section = section_of(&file, i);
        if (section.sh_type == SHT_SYMTAB && !has_table) {
            has_table = true;
            read_symbol_table(symbols, &file, section);
        } else if (strcmp(name_of(&file, section), ".nv.callgraph") == 0 && takes_addresses(&file, section)) {
            symbols->obstacle = POINTS_AT_FUNCTIONS;
        }
    }
    if (!has_table)
        symbols->obstacle = UNREADABLE;
}

/* ---- PTX ---- */

static bool is_in_word(char letter)
{
    return isalnum((unsigned char)letter) || (letter != '\0' && strchr("_$%.:", letter) != NULL);
}

/* Skips a comment or a string that starts at `at`. */
static const char *skip_remark(const char *at, const char *end)
{
    const char *closing = *at == '"'                   ? "\""
                          : *at != '/' || end - at < 2 ? NULL
                          : at[1] == '/'               ? "\n"
                          : at[1] == '*'               ? "*/"
                                                       : NULL;
    if (closing == NULL)
        return at;
    const char *found = memmem(at + 1, (size_t)(end - at - 1), closing, strlen(closing));
    return found != NULL ? found + strlen(closing) - 1 : end - 1;
}

/* The state space stands alone only in a declaration, and in a parameter's attributes. Each name up to the semicolon is
 * taken, since the driver is asked about them all. */
static void read_text(ob_symbols *symbols, const char *at, const char *end)
{
    bool declares = false, imports = false, follows_pointer = false;
    while (at < end) {
        const char *word = at;
        while (at < end && is_in_word(*at))
            at++;
        size_t length = (size_t)(at - word);
        if (length == 0) {
            declares &= *at != ';';
            imports &= *at != ';';
            at = skip_remark(at, end) + 1;
            continue;
        }
#define IS(text) (length == sizeof(text) - 1 && memcmp(word, text, length) == 0)
        declares |= (IS(".global") || IS(".const")) && !follows_pointer;
        imports |= IS(".extern");
        follows_pointer = IS(".ptr");
        symbols->has_managed |= IS(".managed");
#undef IS
        if (imports)
            judge_import(symbols, word, length);
        else if (declares && *word != '.' && !isdigit((unsigned char)*word))
            add_variable(symbols, word, length);
    }
}

/* ---- Any image ---- */

static void read_plain(void *argument, const uint8_t *bytes, size_t size)
{
    ob_symbols *symbols = argument;
    if (size >= sizeof(Elf64_Ehdr) && memcmp(bytes, ELFMAG, SELFMAG) == 0)
        read_cubin(symbols, (cubin){.bytes = bytes, .size = size});
    else if (memmem(bytes, size, ".version", strlen(".version")) != NULL)
        read_text(symbols, (const char *)bytes, (const char *)bytes + size);
    else
        symbols->obstacle = UNREADABLE;
}

void ob_symbols_read(ob_symbols *symbols, const void *image, size_t size, const ob_code_targets *targets)
{
    if (size < sizeof(ob_fat_binary_head) || !ob_image_is_fat(image))
        read_plain(symbols, image, size);
    else if (!ob_fat_binary_visit(image, size, targets, read_plain, symbols))
        symbols->obstacle = UNREADABLE;
    if (symbols->variables.has_failed)
        symbols->obstacle = UNREADABLE;
}
