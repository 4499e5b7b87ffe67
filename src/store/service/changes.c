/* What changed in a space between two versions, as one file: a heading, and then a record for each tensor. A record is
 * followed by the tensor's name, the ids of its changed rows, the values, and Adagrad's sums. Numbers are
 * little-endian.
 *
 * It holds the tensors as they are at the later version, and not the updates that led there. So a tensor that was
 * written many times is saved once, and the file can be applied to any version from the earlier one on. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "store/service/arithmetic.h"
#include "store/service/service.h"

#define TITLE "outboard-store-changes\n"

enum { FORMAT = 1, PIECE = 1 << 20 };

typedef struct heading {
    char title[sizeof TITLE];
    uint64_t format, earlier, later, put_id, count;
    ob_shard shard;
} heading;

enum { REMOVED, WHOLE, ROWS };

typedef struct record {
    uint16_t kind, has_state;
    uint32_t name_size;
    uint64_t version, put_id, row_count;
    ob_spec spec;
} record;

_Static_assert(sizeof(heading) == 72 && sizeof(record) == 168, "both are written as they are");

static ob_spec spec_of_state(ob_spec spec)
{
    spec.type = ob_rule_state_type(spec.type);
    return spec;
}

/* Of the value, or with the state's spec of that. */
static size_t data_size(const record *entry, const char *name, const ob_spec *spec, ob_shard shard)
{
    if (entry->kind == ROWS)
        return entry->row_count * ob_spec_row_size(spec);
    return entry->kind == WHOLE ? ob_part_of(name, &entry->spec, shard).size * (spec->type.bits / entry->spec.type.bits)
                                : 0;
}

/* ---- Writing ---- */

typedef struct writing {
    const ob_changes *changes;
    ob_folder_file *file;
    uint8_t *piece; /* gathers small things, and scattered rows */
    size_t filled;
} writing;

static record describe(const ob_changes *changes, const ob_stored_tensor *stored)
{
    record entry = {.kind = REMOVED, .name_size = (uint32_t)strlen(stored->name)};
    pthread_rwlock_rdlock(&changes->space->lock);
    const ob_layer *value = ob_layer_at(stored->value, changes->pin->version);
    if (value != NULL)
        entry = (record){.kind = stored->being_saved.rows != NULL ? ROWS : WHOLE,
                         .has_state = ob_layer_at(stored->state, changes->pin->version) != NULL,
                         .name_size = entry.name_size,
                         .version = value->version,
                         .put_id = value->put_id,
                         .row_count = stored->being_saved.row_count,
                         .spec = value->spec};
    pthread_rwlock_unlock(&changes->space->lock);
    return entry;
}

uint64_t ob_changes_measure(const ob_changes *changes)
{
    uint64_t size = sizeof(heading);
    for (size_t i = 0; i < changes->count; i++) {
        const char *name = changes->tensors[i]->name;
        record entry = describe(changes, changes->tensors[i]);
        ob_spec state = spec_of_state(entry.spec);
        size += sizeof entry + entry.name_size + entry.row_count * sizeof(int64_t) +
                data_size(&entry, name, &entry.spec, changes->pin->shard) +
                (entry.has_state ? data_size(&entry, name, &state, changes->pin->shard) : 0);
    }
    return size;
}

static bool flush(writing *job)
{
    size_t size = job->filled;
    job->filled = 0;
    return ob_folder_file_write(job->file, job->piece, size);
}

static bool append(writing *job, const void *bytes, size_t size)
{
    if (job->filled + size > PIECE && !flush(job))
        return false;
    memcpy(job->piece + job->filled, bytes, size);
    job->filled += size;
    return true;
}

/* The first changed row from `row` on; there must be one. */
static size_t find_row(const ob_unsaved *change, size_t row)
{
    size_t index = row / 64;
    uint64_t word = change->rows[index] & UINT64_MAX << row % 64;
    while (word == 0)
        word = change->rows[++index];
    return index * 64 + (size_t)__builtin_ctzll(word);
}

static bool write_ids(writing *job, const ob_unsaved *change)
{
    for (size_t i = 0, row = 0; i < change->row_count; i++, row++) {
        row = find_row(change, row);
        if (!append(job, &(int64_t){(int64_t)row}, sizeof(int64_t)))
            return false;
    }
    return true;
}

/* The lock is held for a piece at a time, and never while the disk is waited for. */
static bool write_rows(writing *job, ob_layer *const *history, const ob_unsaved *change, size_t row_size)
{
    ob_space *space = job->changes->space;
    for (size_t left = change->row_count, row = 0, within = 0; left > 0;) {
        if (job->filled == PIECE && !flush(job))
            return false;
        pthread_rwlock_rdlock(&space->lock);
        const ob_layer *layer = ob_layer_at(*history, job->changes->pin->version);
        while (left > 0 && job->filled < PIECE) {
            row = find_row(change, row);
            size_t run = ob_min(row_size - within, PIECE - job->filled);
            memcpy(job->piece + job->filled, ob_layer_row(layer, (int64_t)row, row_size) + within, run);
            job->filled += run;
            if ((within += run) == row_size)
                within = 0, row++, left--;
        }
        pthread_rwlock_unlock(&space->lock);
    }
    return true;
}

static bool write_data(writing *job, const ob_stored_tensor *stored, const record *entry, bool is_state)
{
    const ob_changes *changes = job->changes;
    ob_layer *const *history = is_state ? &stored->state : &stored->value;
    ob_spec spec = is_state ? spec_of_state(entry->spec) : entry->spec;
    if (entry->kind == ROWS)
        return write_rows(job, history, &stored->being_saved, ob_spec_row_size(&spec));
    return flush(job) && ob_snapshot_write_layer(job->file, changes->space, history, changes->pin,
                                                 data_size(entry, stored->name, &spec, changes->pin->shard));
}

/* Removals come first, so that loading frees memory before it takes more. */
static bool write_records(writing *job, bool of_removed)
{
    for (size_t i = 0; i < job->changes->count; i++) {
        const ob_stored_tensor *stored = job->changes->tensors[i];
        record entry = describe(job->changes, stored);
        if ((entry.kind == REMOVED) != of_removed)
            continue;
        if (!append(job, &entry, sizeof entry) || !append(job, stored->name, entry.name_size) ||
            (entry.kind == ROWS && !write_ids(job, &stored->being_saved)) ||
            (entry.kind != REMOVED && !write_data(job, stored, &entry, false)) ||
            (entry.has_state && !write_data(job, stored, &entry, true)))
            return false;
    }
    return true;
}

bool ob_changes_write(ob_folder_file *file, const void *context)
{
    const ob_changes *changes = context;
    const ob_pin *pin = changes->pin;
    heading start = {TITLE, FORMAT, changes->earlier, pin->version, pin->put_id, changes->count, pin->shard};
    writing job = {changes, file, .piece = malloc(PIECE)};
    bool succeeds = job.piece != NULL && append(&job, &start, sizeof start) && write_records(&job, true) &&
                    write_records(&job, false) && flush(&job);
    free(job.piece);
    return succeeds;
}

/* ---- Loading ---- */

typedef struct loading {
    ob_space *space;
    FILE *file;
    ob_failure *failure;
    heading start;
    record entry;
    char name[OB_STORE_MAX_NAME + 1];
} loading;

static bool refuse(const loading *job)
{
    return ob_fail(job->failure, OB_STORE_DISK, "it is cut off or damaged");
}

static bool take(const loading *job, void *into, size_t size)
{
    return fread(into, 1, size, job->file) == size ||
           (ferror(job->file) ? ob_fail(job->failure, OB_STORE_DISK, "%m") : refuse(job));
}

static bool make_layer(const loading *job, const ob_spec *spec, bool zeroed, ob_layer **layer)
{
    record whole = {.kind = WHOLE, .spec = job->entry.spec};
    return (*layer = ob_layer_new(&job->space->account, OB_LAYER_WHOLE, spec, job->failure)) != NULL &&
           ob_block_make(&job->space->account, data_size(&whole, job->name, spec, job->start.shard), zeroed,
                         &(*layer)->block, job->failure);
}

static bool load_whole(const loading *job, ob_stored_tensor *stored)
{
    ob_spec state = spec_of_state(job->entry.spec);
    return make_layer(job, &job->entry.spec, false, &stored->value) &&
           take(job, stored->value->block.bytes, stored->value->block.size) &&
           (!job->entry.has_state || (make_layer(job, &state, false, &stored->state) &&
                                      take(job, stored->state->block.bytes, stored->state->block.size)));
}

static bool take_rows(const loading *job, const uint64_t *ids, ob_layer *layer)
{
    size_t row_size = ob_spec_row_size(&layer->spec);
    for (size_t i = 0; i < job->entry.row_count; i++) {
        if (!(ids[i] < layer->block.size / row_size ? take(job, layer->block.bytes + ids[i] * row_size, row_size)
                                                    : refuse(job)))
            return false;
    }
    return true;
}

static bool load_rows(const loading *job, ob_stored_tensor *stored)
{
    const record *entry = &job->entry;
    ob_spec state = spec_of_state(entry->spec);
    size_t row_size = ob_spec_row_size(&entry->spec);
    if (stored->value == NULL || !ob_spec_equal(&stored->value->spec, &entry->spec) || row_size == 0 ||
        row_size == SIZE_MAX || entry->row_count > stored->value->block.size / row_size)
        return refuse(job);
    uint64_t *ids = malloc((entry->row_count + 1) * sizeof *ids);
    if (ids == NULL)
        return ob_fail_exhausted(job->failure);
    bool succeeds = take(job, ids, entry->row_count * sizeof *ids) && take_rows(job, ids, stored->value) &&
                    (!entry->has_state || ((stored->state != NULL || make_layer(job, &state, true, &stored->state)) &&
                                           take_rows(job, ids, stored->state)));
    free(ids);
    return succeeds;
}

static bool is_valid(const loading *job)
{
    const record *entry = &job->entry;
    if (strlen(job->name) != entry->name_size || ob_name_is_reserved(job->name) ||
        !ob_name_check(job->name, OB_STORE_MAX_NAME, "tensor", &(ob_failure){0}))
        return false;
    if (entry->kind == REMOVED)
        return true;
    ob_spec state = spec_of_state(entry->spec);
    if (entry->kind > ROWS || entry->version > job->start.later || ob_spec_size(&entry->spec) == SIZE_MAX ||
        job->start.shard.index >= job->start.shard.count ||
        (entry->has_state &&
         (!ob_rule_takes(&(ob_rule){.kind = OB_UPDATE_ADAGRAD}, entry->spec.type) || ob_spec_size(&state) == SIZE_MAX)))
        return false;
    for (size_t i = entry->spec.rank; i < OB_TENSOR_MAX_RANK; i++) {
        if (entry->spec.shape[i] != 0)
            return false;
    }
    return true;
}

static bool load_record(loading *job)
{
    ob_space *space = job->space;
    const record *entry = &job->entry;
    if (!take(job, &job->entry, sizeof job->entry) || entry->name_size > OB_STORE_MAX_NAME ||
        !take(job, job->name, entry->name_size))
        return refuse(job);
    job->name[entry->name_size] = '\0';
    if (!is_valid(job))
        return refuse(job);
    ob_stored_tensor *stored = ob_space_find(space, job->name);
    if (stored == NULL && (stored = ob_space_add(space, job->name, job->failure)) == NULL)
        return false;
    if (entry->kind != ROWS) {
        space->tensor_count += (uint64_t)(entry->kind == WHOLE) - (stored->value != NULL);
        ob_layer_free(&space->account, stored->value);
        ob_layer_free(&space->account, stored->state);
        stored->value = stored->state = NULL;
    }
    if (entry->kind == REMOVED) {
        ob_space_prune(space, stored);
        return true;
    }
    if (!(entry->kind == WHOLE ? load_whole(job, stored) : load_rows(job, stored)))
        return false;
    stored->value->version = entry->version;
    stored->value->put_id = entry->put_id;
    return true;
}

/* Every part must be as large as the space's place among its servers says, which a change of place may upset. */
static bool has_right_parts(const ob_space *space)
{
    for (const ob_stored_tensor *each = LIST_FIRST(&space->tensors); each != NULL; each = LIST_NEXT(each, entry)) {
        if (space->shard.index >= space->shard.count ||
            each->value->block.size != ob_part_of(each->name, &each->value->spec, space->shard).size)
            return false;
    }
    return true;
}

static bool load_file(loading *job)
{
    ob_space *space = job->space;
    const heading *start = &job->start;
    if (!take(job, &job->start, sizeof job->start) || memcmp(start->title, TITLE, sizeof TITLE) != 0)
        return refuse(job);
    if (start->format > FORMAT)
        return ob_folder_refuse_later(start->format, job->failure);
    if (start->format != FORMAT || start->later > OB_LAST_VERSION || start->shard.count > OB_STORE_MAX_SERVERS)
        return refuse(job);
    if (start->later <= space->version)
        return true;
    if (start->earlier > space->version)
        return ob_fail(job->failure, OB_STORE_DISK,
                       "it follows version %" PRIu64 ", but the files before it end at %" PRIu64, start->earlier,
                       (uint64_t)space->version);
    for (uint64_t i = 0; i < start->count; i++) {
        if (!ob_loading_may_go_on(space, job->failure) || !load_record(job))
            return false;
    }
    bool has_moved = memcmp(&space->shard, &start->shard, sizeof space->shard) != 0;
    space->version = start->later;
    space->put_id = start->put_id;
    space->shard = start->shard;
    return (fgetc(job->file) == EOF && (!has_moved || has_right_parts(space))) || refuse(job);
}

bool ob_changes_load(ob_space *space, int fd, ob_failure *failure)
{
    int copy = ob_fd_above_stdio(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    loading job = {space, copy >= 0 ? fdopen(copy, "r") : NULL, .failure = failure};
    if (job.file == NULL) {
        if (copy >= 0)
            close(copy);
        return ob_fail_exhausted(failure);
    }
    bool succeeds = load_file(&job);
    fclose(job.file);
    return succeeds;
}
