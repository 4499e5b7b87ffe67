/* Files of tensors: safetensors, a checkpoint's index, .npy, and the store's snapshots, changes and lists of shares. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/store/store_npy.h"
#include "fuzz.h"
#include "store/safetensors/checkpoint.h"
#include "store/service/service.h"

#define TENSOR(name, type, shape, start, end)                                                                          \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":[" #start "," #end "]}"

/* The input is a header's JSON, a NUL, and the tensors' bytes, so that a change to the JSON keeps its length right. */
static ob_buffer make_file(fuzz_input input)
{
    ob_buffer file = {0};
    fuzz_input json = fuzz_take_part(&input, strlen(fuzz_text(input)));
    fuzz_take_byte(&input);
    FUZZ_APPEND(&file, uint64_t, json.size);
    fuzz_append(&file, json.bytes, json.size);
    fuzz_append(&file, input.bytes, input.size);
    return file;
}

static bool parse_safetensors(fuzz_input input)
{
    ob_safetensors header;
    bool is_good = ob_safetensors_parse(input.bytes, input.size, input.size, &header, &(ob_error){0}) == OB_OK;
    for (const ob_safetensors_tensor *each = header.tensors; is_good && each < header.tensors + header.count; each++) {
        uint64_t bits;
        CHECK(each->offset <= input.size && each->size <= input.size - each->offset);
        CHECK(ob_safetensors_bits(each, &bits) && (bits + 7) / 8 == each->size);
    }
    ob_safetensors_free(&header);
    return is_good;
}

static bool parse_header(fuzz_input input)
{
    ob_buffer file = make_file(input);
    bool is_good = parse_safetensors((fuzz_input){file.bytes, file.size});
    ob_buffer_free(&file);
    return is_good;
}

static bool parse_index(fuzz_input input)
{
    static char shard[] = "{" TENSOR("a", "U8", "[1]", 0, 1) "," TENSOR("b", "U8", "[0]", 1, 1) "}\0";
    if (access(fuzz_scratch("shard"), F_OK) != 0) {
        ob_buffer file = make_file((fuzz_input){(uint8_t *)shard, sizeof shard});
        fuzz_scratch_file("shard", file.bytes, file.size);
        ob_buffer_free(&file);
    }
    ob_checkpoint checkpoint;
    const char *path = fuzz_scratch_file("index.json", input.bytes, input.size);
    bool is_good = ob_checkpoint_read(path, &checkpoint, &(ob_error){0}) == OB_OK;
    for (size_t i = 0; i < checkpoint.count; i++)
        CHECK(strstr(checkpoint.shards[i].path, "/../") == NULL);
    ob_checkpoint_free(&checkpoint);
    return is_good;
}

static bool parse_npy(fuzz_input input)
{
    ob_tensor tensor = {0};
    if (!ob_npy_is(input.bytes, input.size) || ob_npy_parse(input.bytes, input.size, &tensor) != NULL)
        return false;
    fuzz_touch(tensor.data, ob_tensor_size(&tensor));
    CHECK(ob_npy_format(&tensor, (char[OB_NPY_MAX_HEADER]){0}) > 0);
    return true;
}

static bool load(bool (*loader)(ob_space *space, int fd, ob_failure *failure), const void *bytes, size_t size)
{
    ob_store_quota quota = {.limit = 1 << 20};
    ob_space *space = ob_space_new(&quota, &(ob_key_quota){.limit = quota.limit}, "owner", "stem");
    int fd = fuzz_memory_file(bytes, size);
    bool is_good = loader(space, fd, &(ob_failure){0});
    close(fd);
    ob_space_free(space);
    CHECK(quota.used == 0);
    return is_good;
}

static bool parse_snapshot(fuzz_input input)
{
    ob_buffer file = make_file(input);
    bool is_good = load(ob_snapshot_load, file.bytes, file.size);
    ob_buffer_free(&file);
    return is_good;
}

/* Twice, so that it also meets a space that has tensors. */
static bool load_changes(ob_space *space, int fd, ob_failure *failure)
{
    bool is_good = ob_changes_load(space, fd, failure);
    space->version = 0;
    return is_good && lseek(fd, 0, SEEK_SET) == 0 && ob_changes_load(space, fd, failure);
}

static bool parse_changes(fuzz_input input)
{
    return load(load_changes, input.bytes, input.size);
}

static bool parse_shares(fuzz_input input)
{
    return load(ob_shares_load, input.bytes, input.size);
}

fuzz_parser *const fuzz_parsers[] = {parse_safetensors, parse_header, parse_index,   parse_npy,
                                     parse_snapshot,    parse_shares, parse_changes, NULL};

#define SEED(parser, text) fuzz_seed(parser, text, sizeof(text) - 1)
#define SNAPSHOT(facts, tensors)                                                                                       \
    "{\"__metadata__\":{\"outboard.store\":\"" facts "\",\"outboard.store.tensors\":\"" tensors "\"},"

/* A tensor is removed, put with Adagrad's sums, and changed in one row. */
static void seed_changes(void)
{
    ob_buffer file = {0};
    fuzz_append(&file, "outboard-store-changes\n", 24);
    fuzz_append(&file, (uint64_t[]){1, 0, 9, 0, 3, UINT64_C(1) << 32}, 6 * sizeof(uint64_t));
    for (uint64_t kind = 0; kind < 3; kind++) {
        fuzz_append(&file, (uint64_t[]){kind | (uint64_t)(kind > 0) << 16 | UINT64_C(1) << 32, 9, 0, kind == 2},
                    4 * sizeof(uint64_t));
        fuzz_append(&file, &(ob_spec){{OB_TYPE_FLOAT, 32, 1}, 1, {2}}, sizeof(ob_spec));
        fuzz_append(&file, "t", 1);
        fuzz_append(&file, (uint64_t[]){1, 2}, kind > 0 ? 2 * sizeof(uint64_t) : 0);
    }
    fuzz_seed_buffer(parse_changes, &file);
}

void fuzz_make_seeds(void)
{
    seed_changes();
    SEED(parse_safetensors, "\2\0\0\0\0\0\0\0{}");
    SEED(parse_header,
         "{" TENSOR("a\\u00e9", "BF16", "[1,2]", 0, 4) "," TENSOR("\xc3\xa9", "F4", "[2]", 4, 5) "} \0abcde");
    SEED(parse_header,
         "{\"__metadata__\":{\"k\":\"v\",\"outboard.v1.type:a\":\"0 4 2 3\"}," TENSOR("a", "U8", "[3]", 0, 3) "}\0abc");
    SEED(parse_index, "\xef\xbb\xbf{\"metadata\":{\"size\":1.5},\"weight_map\":{\"a\":\"./shard\",\"b\":\"./shard\"}}");
    SEED(parse_snapshot, SNAPSHOT("1 3 7 0 1", " 2") TENSOR("t", "F16", "[2]", 0, 4) "," TENSOR(
                             "__adagrad__/t", "F32", "[2]", 4, 12) "}\0abcdefghijkl");
    SEED(parse_snapshot, SNAPSHOT("1 3 7 1 2", " 2,0,2") TENSOR("t", "U8", "[0,2]", 0, 0) "}");
    SEED(parse_shares, "outboard-store-shares 2\nowner a\nread b\r\nkey 0f\nwrite *\n");

    char header[OB_NPY_MAX_HEADER];
    ob_buffer file = {0};
    fuzz_append(&file, header,
                ob_npy_format(&(ob_tensor){.type = {OB_TYPE_FLOAT, 16, 1}, .rank = 2, .shape = {1, 2}}, header));
    fuzz_append(&file, "abcd", 4);
    fuzz_seed_buffer(parse_npy, &file);
}
