/* Module images, compressed pieces, changes to mirrored memory, and the cache's files. */
#include <elf.h>
#include <stdlib.h>

#include "content/codec.h"
#include "content/palette.h"
#include "content/sealed.h"
#include "fuzz.h"
#include "mirror/diff.h"
#include "mirror/packed_diff.h"
#include "protocol/fat_binary.h"
#include "protocol/image.h"
/* For its reader alone: the way in from outside opens one file in a process's life. */
#include "server/kernel/remembered.c" // NOLINT(bugprone-suspicious-include)

/* The server measures what the client has cut to its measure, and the two must agree. */
static bool parse_image(fuzz_input input)
{
    size_t size = ob_image_size(input.bytes, input.size);
    CHECK(size <= input.size && (size == 0 || ob_image_size(input.bytes, size) == size));
    return size > 0;
}

/* What is left is a whole image, and needs no more trimming. */
static bool parse_fat_binary(fuzz_input input)
{
    uint8_t gpus[2];
    fuzz_take(&input, gpus, sizeof gpus);
    ob_code_targets targets = {2, {gpus[0], gpus[1] / 2}, gpus[1] % 2};
    size_t size = ob_fat_binary_trim(input.bytes, input.size, &targets, NULL);
    if (size == 0)
        return false;
    uint8_t *trimmed = malloc(size);
    CHECK(size < input.size && ob_fat_binary_trim(input.bytes, input.size, &targets, trimmed) == size);
    CHECK(ob_image_size(trimmed, size) == size && ob_fat_binary_trim(trimmed, size, &targets, NULL) == 0);
    CHECK(ob_fat_binary_is_ready(trimmed, size, &targets) == ob_fat_binary_is_ready(input.bytes, input.size, &targets));
    free(trimmed);
    return true;
}

static ob_palette palette;

typedef struct palette_head {
    uint16_t size, width, sizes[OB_PALETTE_STREAMS];
} palette_head;

/* The streams as they are behind zstd, which hides them from the fuzzer. What they make splits and joins again. */
static bool parse_palette(fuzz_input input)
{
    static uint8_t again[UINT16_MAX];
    palette_head head;
    fuzz_take(&input, &head, sizeof head);
    for (ob_palette_stream each = 0; each < OB_PALETTE_STREAMS; each++)
        fuzz_take(&input, palette.streams[each], palette.sizes[each] = head.sizes[each]);
    uint8_t *joined = malloc(ob_max(head.size, 1));
    bool is_good = ob_palette_join(&palette, head.width, joined, head.size);
    CHECK(!is_good ||
          (ob_palette_split(&palette, head.width, joined, head.size, SIZE_MAX) &&
           ob_palette_join(&palette, head.width, again, head.size) && memcmp(again, joined, head.size) == 0));
    free(joined);
    return is_good;
}

typedef struct piece_head {
    uint16_t size, packing;
} piece_head;

static bool parse_piece(fuzz_input input)
{
    piece_head head;
    fuzz_take(&input, &head, sizeof head);
    ob_codec *codec = ob_codec_borrow();
    uint8_t *unpacked = malloc(ob_max(head.size, 1));
    bool is_good = ob_codec_unpack(codec, head.packing, input.bytes, input.size, unpacked, head.size);
    free(unpacked);
    ob_codec_return(codec);
    return is_good;
}

static bool parse_diff(fuzz_input input)
{
    ob_diff_reader reader;
    if (!ob_diff_open(&reader, input.bytes, input.size, &(ob_diff_header){0}))
        return false;
    for (size_t lines = 0; ob_diff_next(&reader, &(ob_diff_line){0}); lines++)
        CHECK(lines < input.size);
    return !reader.malformed;
}

/* Whatever unpacks is a whole diff. */
static bool parse_packed_diff(fuzz_input input)
{
    ob_buffer diff = {0};
    bool is_good = ob_diff_unpack(input.bytes, input.size, &diff) == OB_OK;
    CHECK(!is_good || parse_diff((fuzz_input){diff.bytes, diff.size}));
    ob_buffer_free(&diff);
    return is_good;
}

/* The same bytes as a disk cache's label, as its count of bytes, and as an entry that they do not match. */
static bool parse_disk_cache(fuzz_input input)
{
    char label[OB_DISK_CACHE_MAX_LABEL + 1], entry[sizeof "v2/" + OB_DIGEST_TEXT] = "v2/", bytes[8] = "content";
    ob_disk_cache disk_cache;
    ob_digest digest;
    CHECK(ob_disk_cache_open(AT_FDCWD, fuzz_scratch(""), "v2", true, &disk_cache));
    ob_digest_piece(bytes, sizeof bytes, &digest);
    ob_digest name = ob_sealed_name(&digest);
    ob_digest_format(&name, entry + strlen(entry));
    fuzz_scratch_file("v2/label", input.bytes, input.size);
    fuzz_scratch_file("v2/usage", input.bytes, input.size);
    fuzz_scratch_file(entry, input.bytes, input.size);
    ob_disk_cache_read_label(&disk_cache, label);
    CHECK(strpbrk(label, "\"\\\n\x1b") == NULL);
    if (ob_sealed_get(&disk_cache, &digest, bytes, sizeof bytes, 0) == OB_DISK_CACHE_HIT)
        CHECK(strcmp(bytes, "content") == 0);
    CHECK(ob_sealed_put(&disk_cache, &(ob_disk_cache_policy){.limit = 1 << 20}, &digest, "content", sizeof bytes,
                        bytes) ||
          errno == ENOSPC);
    ob_disk_cache_close(&disk_cache);
    return true;
}

static bool parse_entry_name(fuzz_input input)
{
    char again[OB_DIGEST_TEXT];
    const char *text = fuzz_text(input);
    ob_digest digest;
    if (!ob_digest_parse(text, &digest))
        return false;
    ob_digest_format(&digest, again);
    CHECK(strcmp(text, again) == 0);
    return true;
}

/* With no folder, a damaged file is not replaced. */
static bool parse_answers(fuzz_input input)
{
    static uint8_t answers[OB_MAX_REMEMBERED];
    file = fuzz_memory_file(input.bytes, input.size);
    size_t size = read_answers(answers);
    CHECK(size <= input.size);
    return file >= 0 && close(file) == 0;
}

fuzz_parser *const fuzz_parsers[] = {parse_image,       parse_piece,   parse_diff,       parse_disk_cache,
                                     parse_entry_name,  parse_answers, parse_fat_binary, parse_palette,
                                     parse_packed_diff, NULL};

static void seed_images(void)
{
    enum { SECTIONS = 3, END = sizeof(Elf64_Ehdr) + SECTIONS * sizeof(Elf64_Shdr) };
    fuzz_seed(parse_image, ".version 9.0\n", sizeof ".version 9.0\n");
    fuzz_seed(parse_image, "\x50\xed\x55\xba\1\0\x10\0\4\0\0\0\0\0\0\0abc", 20);
    for (int stated = 0; stated <= SECTIONS; stated += SECTIONS) {
        ob_buffer cubin = {0};
        FUZZ_APPEND(&cubin, Elf64_Ehdr, ELFMAG, .e_shoff = sizeof(Elf64_Ehdr), .e_shnum = stated);
        FUZZ_APPEND(&cubin, Elf64_Shdr, .sh_size = SECTIONS);
        FUZZ_APPEND(&cubin, Elf64_Shdr, .sh_type = SHT_PROGBITS, .sh_offset = END, .sh_size = 4);
        FUZZ_APPEND(&cubin, Elf64_Shdr, .sh_type = SHT_LOPROC, .sh_size = 4096);
        fuzz_append(&cubin, "code", 4);
        fuzz_seed_buffer(parse_image, &cubin);
    }
}

static void seed_fat_binary(void)
{
    enum { ENTRIES = 4, ENTRY = 64 };
    ob_buffer seed = {0};
    fuzz_append(&seed, (uint8_t[]){90, 2 * 89}, 2);
    FUZZ_APPEND(&seed, ob_fat_binary_head, 0xba55ed50, 1, sizeof(ob_fat_binary_head), (uint64_t)ENTRIES * ENTRY);
    for (int i = 0; i < ENTRIES; i++)
        fuzz_append(&seed, (uint8_t[ENTRY]){i == 0 ? 1 : 2, 0, 1, 1, ENTRY, [26] = 1, [28] = 70 + 10 * i, [40] = 0x11},
                    ENTRY);
    fuzz_seed_buffer(parse_fat_binary, &seed);
}

static void seed_palettes(void)
{
    uint16_t ramp[1201];
    for (size_t i = 0; i < OB_COUNT(ramp); i++)
        ramp[i] = (uint16_t)(i % 300);
    for (uint16_t width = 2; width <= 8; width *= 2) {
        ob_buffer seed = {0};
        CHECK(ob_palette_split(&palette, width, (uint8_t *)ramp, sizeof ramp, SIZE_MAX));
        FUZZ_APPEND(&seed, palette_head, sizeof ramp, width, {palette.sizes[0], palette.sizes[1], palette.sizes[2]});
        for (ob_palette_stream each = 0; each < OB_PALETTE_STREAMS; each++)
            fuzz_append(&seed, palette.streams[each], palette.sizes[each]);
        fuzz_seed_buffer(parse_palette, &seed);
    }
}

static void seed_pieces(void)
{
    uint8_t plain[1001], packed[sizeof plain];
    for (size_t i = 0; i < sizeof plain; i++)
        plain[i] = (uint8_t)(i * i % 7 % 3);
    ob_codec *codec = ob_codec_borrow();
    for (ob_packing packing = OB_PACKING_WHOLE; packing < OB_PACKING_COUNT; packing++) {
        ob_buffer piece = {0};
        FUZZ_APPEND(&piece, piece_head, sizeof plain, packing);
        fuzz_append(&piece, packed, ob_codec_pack(codec, packing, plain, sizeof plain, packed));
        fuzz_seed_buffer(parse_piece, &piece);
    }
    ob_codec_return(codec);
}

static void seed_answers(void)
{
    file = fuzz_memory_file(NULL, 0);
    ob_serve_obRemember(1, "one", 3);
    ob_serve_obRemember(2, "a longer answer", 15);
    ob_buffer records = fuzz_read_back(file);
    fuzz_seed_buffer(parse_answers, &records);
}

static void seed_packed_diff(void)
{
    ob_diff_writer writer = {0};
    for (uint64_t line = 0; line < 400; line++)
        CHECK(ob_diff_append(&writer, &(ob_diff_line){1, false, line, UINT64_MAX >> line % 9, {{line % 3}}}));
    ob_buffer packed = {0};
    writer.last->header = (ob_diff_header){.number = 1};
    CHECK(ob_diff_pack(writer.last->bytes, writer.last->size, 1e6, &packed));
    fuzz_seed_buffer(parse_packed_diff, &packed);
    ob_diff_free_list(writer.first);
}

void fuzz_make_seeds(void)
{
    seed_packed_diff();
    seed_images();
    seed_fat_binary();
    seed_palettes();
    seed_pieces();
    seed_answers();
    fuzz_seed_text(parse_disk_cache, "00000000000000004096\n");
    fuzz_seed_text(parse_entry_name, "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff");
    ob_diff_writer writer = {0};
    CHECK(ob_diff_begin(&writer) && ob_diff_append(&writer, &(ob_diff_line){1, false, 0, 0xff01}) &&
          ob_diff_append(&writer, &(ob_diff_line){2, true, 9, UINT64_MAX}));
    fuzz_seed(parse_diff, writer.first->bytes, writer.first->size);
    ob_diff_free_list(writer.first);
}
