#include "protocol/cubin.h"

#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"
#include "base/table.h"

/* This is what the tools of CUDA 12 and 13 write, and `cuobjdump -elf` shows. */
enum { ABI_OF_CUDA_12 = 7, ABI_OF_CUDA_13 = 8, MACHINE_CUDA = 190, SYMBOL_IS_KERNEL = 0x10 };
enum { SECTION_INFO = SHT_LOPROC, SECTION_CALL_GRAPH, SECTION_COMPATIBILITY = SHT_LOPROC + 0x86 };
enum { BARRIER_COUNT_IN_FLAGS = 0x7f << 20, SYMBOL_IN_INFO = 0xffffff, PLACE_OF_PARAMETER = 0x3ff00 };
enum { FORM_BARE = 1, FORM_SIZED = 4 };
enum {
    TAG_MAX_THREADS = 0x05,
    TAG_PARAMETER_BANK = 0x0a,
    TAG_REQUIRED_BLOCK = 0x10,
    TAG_FRAME = 0x11,
    TAG_STACK = 0x12,
    TAG_PARAMETER = 0x17,
    TAG_PARAMETER_BYTES = 0x19,
    TAG_REGISTERS = 0x2f,
    TAG_API_VERSION = 0x37,
    TAG_REQUIRED_CLUSTER = 0x3d,
    TAG_NEEDS_CLUSTER = 0x3e,
    TAG_MAX_CLUSTER = 0x3f,
    TAG_LARGE_PARAMETER = 0x45,
};
enum { MOST_PARAMETER_BYTES = 32764, LARGEST_SIZE = 1 << 30, LARGEST_DIMENSION = 1024 };

typedef enum trait_kind {
    TRAIT_SEGMENT = 1,
    TRAIT_SECTION,
    TRAIT_SYMBOL,
    TRAIT_RELOCATION,
    TRAIT_ATTRIBUTE,
    TRAIT_NOTE,
} trait_kind;

typedef struct span {
    const uint8_t *bytes;
    size_t size;
} span;

typedef struct attribute {
    uint8_t form, tag;
    uint16_t value; /* or, in the sized form, how many bytes follow */
    uint32_t words[3];
} attribute;

/* What is known of the function that a section of code holds. */
typedef struct function {
    const char *name;
    uint32_t symbol;
    bool is_kernel, has_attributes;
    ob_cubin_kernel kernel;
} function;

typedef struct reading {
    span image, section_names, symbols, symbol_names;
    Elf64_Ehdr head;
    function *functions; /* by section */
    ob_cubin *cubin;
} reading;

static bool holds(span whole, uint64_t offset, uint64_t size)
{
    return offset <= whole.size && size <= whole.size - offset;
}

static bool take(span *rest, void *to, size_t size)
{
    if (size > rest->size)
        return false;
    memcpy(to, rest->bytes, size);
    *rest = (span){rest->bytes + size, rest->size - size};
    return true;
}

static Elf64_Shdr section_at(const reading *r, size_t index)
{
    Elf64_Shdr section = {0};
    if (index < r->head.e_shnum)
        memcpy(&section, r->image.bytes + r->head.e_shoff + index * sizeof section, sizeof section);
    return section;
}

static Elf64_Sym symbol_at(const reading *r, size_t index)
{
    Elf64_Sym symbol = {0};
    if (index < r->symbols.size / sizeof symbol)
        memcpy(&symbol, r->symbols.bytes + index * sizeof symbol, sizeof symbol);
    return symbol;
}

static bool is_symbol(const reading *r, uint64_t index)
{
    return index < r->symbols.size / sizeof(Elf64_Sym);
}

/* Empty if they are not in the image. */
static span contents_of(const reading *r, Elf64_Shdr section)
{
    bool is_there = section.sh_type != SHT_NOBITS && holds(r->image, section.sh_offset, section.sh_size);
    return is_there ? (span){r->image.bytes + section.sh_offset, section.sh_size} : (span){0};
}

static span strings_in(const reading *r, size_t index)
{
    span strings = contents_of(r, section_at(r, index));
    bool is_ended = strings.size > 0 && strings.bytes[strings.size - 1] == '\0';
    return is_ended && section_at(r, index).sh_type == SHT_STRTAB ? strings : (span){0};
}

static const char *string_at(span strings, uint32_t offset)
{
    return offset < strings.size ? (const char *)strings.bytes + offset : NULL;
}

static bool note_trait(reading *r, trait_kind kind, uint64_t number, const void *bytes, size_t size)
{
    ob_cubin *cubin = r->cubin;
    uint64_t trait = ob_hash(ob_hash(kind, &number, sizeof number), bytes, size);
    for (size_t i = 0; i < cubin->trait_count; i++)
        if (cubin->traits[i] == trait)
            return true;
    if (cubin->trait_count == OB_CUBIN_MAX_TRAITS)
        return false;
    cubin->traits[cubin->trait_count++] = trait;
    return true;
}

/* ---- The head and the symbols ---- */

static bool read_head(reading *r)
{
    Elf64_Ehdr *head = &r->head;
    if (!take(&(span){r->image.bytes, r->image.size}, head, sizeof *head) ||
        memcmp(head->e_ident, ELFMAG, SELFMAG) != 0 || head->e_ident[EI_CLASS] != ELFCLASS64 ||
        head->e_type != ET_EXEC || head->e_machine != MACHINE_CUDA || head->e_shentsize != sizeof(Elf64_Shdr) ||
        !holds(r->image, head->e_shoff, head->e_shnum * sizeof(Elf64_Shdr)) ||
        !holds(r->image, head->e_phoff, head->e_phnum * sizeof(Elf64_Phdr)))
        return false;
    if (head->e_ident[EI_ABIVERSION] == ABI_OF_CUDA_12) {
        r->cubin->architecture = head->e_flags & UINT8_MAX;
        r->cubin->ptx_architecture = head->e_flags >> 16 & UINT8_MAX;
    } else if (head->e_ident[EI_ABIVERSION] == ABI_OF_CUDA_13) {
        r->cubin->architecture = head->e_flags >> 8 & UINT8_MAX;
    }
    Elf64_Ehdr kind = *head;
    kind.e_phoff = kind.e_shoff = kind.e_phnum = kind.e_shnum = kind.e_shstrndx = 0;
    r->cubin->format = ob_hash(0, &kind, sizeof kind);
    r->section_names = strings_in(r, head->e_shstrndx);
    return r->cubin->architecture != 0 && r->section_names.size > 0;
}

static bool read_segments(reading *r)
{
    Elf64_Phdr segment;
    for (span rest = {r->image.bytes + r->head.e_phoff, r->head.e_phnum * sizeof segment};
         take(&rest, &segment, sizeof segment);)
        if (!holds(r->image, segment.p_offset, segment.p_filesz) ||
            !note_trait(r, TRAIT_SEGMENT, segment.p_type, "", 0))
            return false;
    return true;
}

static bool read_symbol(reading *r, uint32_t index)
{
    Elf64_Sym symbol = symbol_at(r, index);
    Elf64_Shdr home = section_at(r, symbol.st_shndx);
    const char *name = string_at(r->symbol_names, symbol.st_name);
    if (name == NULL || symbol.st_shndx >= r->head.e_shnum)
        return false;
    uint64_t kind = (uint64_t)home.sh_type << 16 | (unsigned)symbol.st_info << 8 | symbol.st_other;
    if (symbol.st_shndx == SHN_UNDEF) /* the driver must have it */
        return note_trait(r, TRAIT_SYMBOL, kind, name, strlen(name));
    bool is_kernel = (symbol.st_other & SYMBOL_IS_KERNEL) != 0;
    if ((home.sh_flags & SHF_EXECINSTR) && (home.sh_info & SYMBOL_IN_INFO) == index)
        r->functions[symbol.st_shndx] = (function){name, index, is_kernel, false, {0}};
    else if (is_kernel)
        return false;
    return holds((span){NULL, home.sh_size}, symbol.st_value, symbol.st_size) &&
           note_trait(r, TRAIT_SYMBOL, kind, "", 0);
}

static bool read_symbols(reading *r)
{
    Elf64_Shdr table = {0};
    for (size_t i = 0; i < r->head.e_shnum && table.sh_type != SHT_SYMTAB; i++)
        table = section_at(r, i);
    r->symbols = contents_of(r, table);
    r->symbol_names = strings_in(r, table.sh_link);
    bool is_sound = table.sh_type == SHT_SYMTAB && r->symbols.size % sizeof(Elf64_Sym) == 0;
    for (uint32_t i = 0; is_sound && is_symbol(r, i); i++)
        is_sound = read_symbol(r, i);
    return is_sound;
}

/* ---- Attributes ---- */

static bool take_attribute(span *rest, attribute *next)
{
    *next = (attribute){0};
    if (!take(rest, next, offsetof(attribute, words)) || next->form < FORM_BARE || next->form > FORM_SIZED ||
        next->tag >= OB_CUBIN_TAGS)
        return false;
    size_t size = next->form == FORM_SIZED ? next->value : 0;
    if (size > rest->size)
        return false;
    memcpy(next->words, rest->bytes, ob_min(size, sizeof next->words));
    *rest = (span){rest->bytes + size, rest->size - size};
    return true;
}

static void note_tag(ob_cubin_kernel *kernel, uint8_t tag)
{
    kernel->tags[tag / 64] |= UINT64_C(1) << tag % 64;
}

/* Each of these names its function. */
static bool read_common_attributes(reading *r, span rest)
{
    for (attribute each; rest.size > 0;) {
        if (!take_attribute(&rest, &each) || !note_trait(r, TRAIT_ATTRIBUTE, each.tag, &each.form, sizeof each.form))
            return false;
        if (each.tag != TAG_REGISTERS && each.tag != TAG_STACK && each.tag != TAG_FRAME)
            continue;
        if (each.form != FORM_SIZED || each.value != 2 * sizeof(uint32_t) || !is_symbol(r, each.words[0]))
            return false;
        function *subject = &r->functions[symbol_at(r, each.words[0]).st_shndx];
        if (subject->symbol != each.words[0])
            continue;
        note_tag(&subject->kernel, each.tag);
        if (each.tag != TAG_FRAME)
            *(each.tag == TAG_REGISTERS ? &subject->kernel.registers : &subject->kernel.stack_bytes) = each.words[1];
    }
    return true;
}

/* They come last to first. */
static bool add_parameter(reading *r, ob_cubin_kernel *kernel, const attribute *of)
{
    uint32_t number = of->words[1] & UINT16_MAX, offset = of->words[1] >> 16;
    uint32_t size = of->tag == TAG_PARAMETER ? of->words[2] >> 18 : of->words[2] & UINT16_MAX;
    ob_buffer *all = &r->cubin->parameters;
    if (kernel->parameter_count == 0) {
        kernel->first_parameter = (uint32_t)(all->size / sizeof(ob_cubin_parameter));
        kernel->parameter_count = number + 1;
        uint8_t *room = ob_buffer_extend(all, kernel->parameter_count * sizeof(ob_cubin_parameter));
        if (room == NULL)
            return false;
        memset(room, 0, kernel->parameter_count * sizeof(ob_cubin_parameter));
    }
    ob_cubin_parameter *own = (ob_cubin_parameter *)all->bytes + kernel->first_parameter;
    if (of->value != sizeof of->words || number >= kernel->parameter_count || own[number].size != 0 || size == 0 ||
        offset + size > MOST_PARAMETER_BYTES)
        return false;
    own[number] = (ob_cubin_parameter){(uint16_t)offset, (uint16_t)size};
    uint32_t place[] = {of->words[0], of->words[2] & (of->tag == TAG_PARAMETER ? PLACE_OF_PARAMETER : ~UINT16_MAX)};
    return note_trait(r, TRAIT_ATTRIBUTE, of->tag, place, sizeof place);
}

static bool parameters_fill(const ob_cubin *cubin, const ob_cubin_kernel *kernel, uint32_t size)
{
    const ob_cubin_parameter *each = ob_cubin_parameters(cubin, kernel);
    uint32_t end = 0;
    for (uint32_t i = 0; i < kernel->parameter_count; i++) {
        if (each[i].size == 0 || each[i].offset < end)
            return false;
        end = each[i].offset + each[i].size;
    }
    return end == size;
}

static bool read_shape(const attribute *from, uint32_t shape[3])
{
    memcpy(shape, from->words, sizeof from->words);
    return shape[0] - 1 < LARGEST_DIMENSION && shape[1] - 1 < LARGEST_DIMENSION && shape[2] - 1 < LARGEST_DIMENSION;
}

static bool read_attribute(reading *r, ob_cubin_kernel *kernel, const attribute *each)
{
    uint32_t shape[3];
    switch (each->tag) {
    case TAG_PARAMETER:
    case TAG_LARGE_PARAMETER:
        return add_parameter(r, kernel, each);
    case TAG_PARAMETER_BANK: {
        uint64_t start = each->words[1] & UINT16_MAX;
        Elf64_Shdr bank = section_at(r, symbol_at(r, each->words[0]).st_shndx);
        return start + (each->words[1] >> 16) <= bank.sh_size && note_trait(r, TRAIT_ATTRIBUTE, start << 8, "", 0);
    }
    case TAG_API_VERSION:
        return note_trait(r, TRAIT_ATTRIBUTE, each->tag, each->words, sizeof each->words);
    case TAG_MAX_THREADS:
        if (!read_shape(each, shape))
            return false;
        kernel->most_threads = shape[0] * shape[1] * shape[2];
        return true;
    case TAG_REQUIRED_BLOCK:
        return read_shape(each, kernel->block);
    case TAG_REQUIRED_CLUSTER:
        return read_shape(each, kernel->cluster);
    case TAG_NEEDS_CLUSTER:
        kernel->needs_cluster = true;
        return true;
    case TAG_MAX_CLUSTER:
        kernel->most_blocks = each->words[0];
        return true;
    default:
        return true;
    }
}

static bool read_own_attributes(reading *r, function *owner, span rest)
{
    uint32_t parameter_bytes = 0;
    if (owner->has_attributes)
        return false;
    owner->has_attributes = true;
    for (attribute each; rest.size > 0;) {
        if (!take_attribute(&rest, &each) || !note_trait(r, TRAIT_ATTRIBUTE, each.tag, &each.form, sizeof each.form) ||
            !read_attribute(r, &owner->kernel, &each))
            return false;
        note_tag(&owner->kernel, each.tag);
        if (each.tag == TAG_PARAMETER_BYTES)
            parameter_bytes = each.value;
    }
    return parameters_fill(r->cubin, &owner->kernel, parameter_bytes);
}

/* What the code needs of a GPU and a driver, so the values count too. */
static bool read_compatibility(reading *r, span rest)
{
    for (attribute each; rest.size > 0;)
        if (!take_attribute(&rest, &each) || !note_trait(r, TRAIT_NOTE, 0, &each, sizeof each))
            return false;
    return true;
}

/* ---- Sections ---- */

static bool read_relocations(reading *r, Elf64_Shdr section)
{
    Elf64_Rela each = {0};
    span rest = contents_of(r, section);
    uint64_t room = section_at(r, section.sh_info).sh_size;
    while (take(&rest, &each, section.sh_type == SHT_RELA ? sizeof(Elf64_Rela) : sizeof(Elf64_Rel)))
        if (each.r_offset >= room || !is_symbol(r, ELF64_R_SYM(each.r_info)) ||
            !note_trait(r, TRAIT_RELOCATION, ELF64_R_TYPE(each.r_info), "", 0))
            return false;
    return rest.size == 0;
}

/* Pairs of symbols, in lists that negative numbers set apart. */
static bool read_call_graph(const reading *r, span rest)
{
    enum { LISTS = 4 };
    for (int32_t symbol; take(&rest, &symbol, sizeof symbol);)
        if (symbol < -LISTS || (symbol > 0 && !is_symbol(r, (uint32_t)symbol)))
            return false;
    return rest.size == 0;
}

/* A version, and where five strings about the compiler start. */
static bool read_tools(span rest)
{
    uint32_t words[6];
    bool is_sound = take(&rest, words, sizeof words);
    for (size_t i = 1; is_sound && i < OB_COUNT(words); i++)
        is_sound = words[i] < rest.size;
    return is_sound;
}

static bool read_note(reading *r, const char *name, span rest)
{
    Elf64_Nhdr head;
    char maker[sizeof "NVIDIA Corp"];
    struct {
        uint16_t version, ptx_architecture;
    } start;
    if (!take(&rest, &head, sizeof head) || head.n_namesz != sizeof maker || !take(&rest, maker, sizeof maker) ||
        head.n_descsz > rest.size || !note_trait(r, TRAIT_NOTE, head.n_type, maker, sizeof maker))
        return false;
    if (strcmp(name, ".note.nv.tkinfo") == 0)
        return read_tools(rest);
    if (strcmp(name, ".note.nv.cuinfo") == 0 && take(&(span){rest.bytes, rest.size}, &start, sizeof start))
        r->cubin->ptx_architecture = start.ptx_architecture;
    return note_trait(r, TRAIT_NOTE, head.n_type, rest.bytes, rest.size);
}

/* The function that a section is about, or null. */
static function *owner_of(const reading *r, size_t index)
{
    Elf64_Shdr section = section_at(r, index);
    bool names_code =
        section.sh_type == SHT_PROGBITS || section.sh_type == SHT_NOBITS || section.sh_type == SECTION_INFO;
    size_t code = section.sh_flags & SHF_EXECINSTR ? index : names_code ? section.sh_info : 0;
    return code < r->head.e_shnum && r->functions[code].name != NULL ? &r->functions[code] : NULL;
}

/* How much of a section's name gives its kind: the rest names its function, or what it relocates. Zero if it does not.
 */
static size_t measure_stem(const reading *r, size_t index, const char *name)
{
    Elf64_Shdr section = section_at(r, index);
    const function *owner = owner_of(r, index);
    const char *rest = section.sh_type == SHT_REL || section.sh_type == SHT_RELA
                           ? string_at(r->section_names, section_at(r, section.sh_info).sh_name)
                       : owner != NULL ? owner->name
                                       : "";
    size_t length = strlen(name), tail = rest != NULL ? strlen(rest) : SIZE_MAX;
    return tail < length && strcmp(name + length - tail, rest) == 0 ? length - tail : 0;
}

static bool has_stem(const char *name, size_t length, const char *stem)
{
    return length == strlen(stem) && memcmp(name, stem, length) == 0;
}

static void note_size(reading *r, Elf64_Shdr section, const char *name, size_t stem, function *owner)
{
    if (owner != NULL && has_stem(name, stem, ".nv.shared."))
        owner->kernel.shared_bytes = (uint32_t)section.sh_size;
    else if (has_stem(name, stem, ".nv.constant3"))
        r->cubin->constant_bytes = (uint32_t)section.sh_size;
    else if (owner == NULL && (section.sh_flags & SHF_WRITE))
        r->cubin->data_bytes += section.sh_size;
}

static bool read_section(reading *r, size_t index)
{
    Elf64_Shdr section = section_at(r, index);
    span contents = contents_of(r, section);
    function *owner = owner_of(r, index);
    const char *name = string_at(r->section_names, section.sh_name);
    size_t stem = name != NULL ? measure_stem(r, index, name) : 0;
    uint64_t kind[] = {section.sh_type, section.sh_flags & ~(uint64_t)BARRIER_COUNT_IN_FLAGS, section.sh_entsize,
                       section.sh_addr, section_at(r, section.sh_link).sh_type};
    if (stem == 0 || section.sh_size > LARGEST_SIZE || section.sh_link >= r->head.e_shnum ||
        (section.sh_type != SHT_NOBITS && contents.size != section.sh_size) ||
        __builtin_popcountll(section.sh_addralign) != 1 || section.sh_addralign > LARGEST_DIMENSION ||
        !note_trait(r, TRAIT_SECTION, ob_hash(0, kind, sizeof kind), name, stem))
        return false;
    switch (section.sh_type) {
    case SHT_REL:
    case SHT_RELA:
        return read_relocations(r, section);
    case SHT_NOTE:
        return read_note(r, name, contents);
    case SECTION_INFO:
        return owner != NULL ? read_own_attributes(r, owner, contents) : read_common_attributes(r, contents);
    case SECTION_CALL_GRAPH:
        return read_call_graph(r, contents);
    case SECTION_COMPATIBILITY:
        return read_compatibility(r, contents);
    default:
        note_size(r, section, name, stem, owner);
        return true;
    }
}

static int compare_hashes(const void *left, const void *right)
{
    uint64_t one = *(const uint64_t *)left, other = *(const uint64_t *)right;
    return (one > other) - (one < other);
}

static bool list_kernels(reading *r)
{
    ob_buffer *kernels = &r->cubin->kernels;
    for (function *each = r->functions; each < r->functions + r->head.e_shnum; each++) {
        if (!each->is_kernel)
            continue;
        uint8_t *room = ob_buffer_extend(kernels, sizeof each->kernel);
        if (room == NULL || !each->has_attributes || !ob_cubin_kernel_has_tag(&each->kernel, TAG_REGISTERS) ||
            !ob_cubin_kernel_has_tag(&each->kernel, TAG_STACK))
            return false;
        each->kernel.name_hash = ob_hash(0, each->name, strlen(each->name));
        memcpy(room, &each->kernel, sizeof each->kernel);
    }
    if (kernels->size > 0)
        qsort(kernels->bytes, kernels->size / sizeof(ob_cubin_kernel), sizeof(ob_cubin_kernel), compare_hashes);
    return true;
}

ob_cubin *ob_cubin_read(const void *image, size_t size)
{
    reading r = {.image = {image, size}, .cubin = calloc(1, sizeof(ob_cubin))};
    bool is_sound = r.cubin != NULL && read_head(&r) &&
                    (r.functions = calloc(r.head.e_shnum, sizeof *r.functions)) != NULL && read_segments(&r) &&
                    read_symbols(&r);
    for (size_t i = 1; is_sound && i < r.head.e_shnum; i++)
        is_sound = read_section(&r, i);
    is_sound = is_sound && list_kernels(&r);
    free(r.functions);
    if (is_sound)
        return r.cubin;
    ob_cubin_free(r.cubin);
    return NULL;
}

void ob_cubin_free(ob_cubin *cubin)
{
    if (cubin == NULL)
        return;
    ob_buffer_free(&cubin->kernels);
    ob_buffer_free(&cubin->parameters);
    free(cubin);
}

const ob_cubin_kernel *ob_cubin_find(const ob_cubin *cubin, uint64_t name_hash)
{
    size_t count = cubin->kernels.size / sizeof(ob_cubin_kernel);
    return count > 0 ? bsearch(&name_hash, cubin->kernels.bytes, count, sizeof(ob_cubin_kernel), compare_hashes) : NULL;
}
