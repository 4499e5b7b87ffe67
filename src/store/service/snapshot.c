/* A space as one safetensors file. Its metadata has:
 *
 *     outboard.store            "1 VERSION PUT_ID INDEX COUNT": the format, and this server's place among several
 *     outboard.store.space      the space's name, for people
 *     outboard.store.tensors    for each tensor in the order of their names, "VERSION", and with several servers
 *                               the whole shape as ",DIMENSION..."; spaces between
 *     outboard.store.marks      with several servers, each tensor's put id likewise. Without it they are 0 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "store/safetensors/safetensors.h"
#include "store/service/arithmetic.h"
#include "store/service/service.h"

#define FACTS_NOTE "outboard.store"
#define SPACE_NOTE "outboard.store.space"
#define TENSORS_NOTE "outboard.store.tensors"
#define PUT_IDS_NOTE "outboard.store.marks"

enum { FORMAT = 1, PIECE = 1 << 20 };

/* One tensor of the file. */
typedef struct saved {
    ob_layer *const *history;
    char *state_name;
    ob_spec spec; /* of this server's part */
} saved;

typedef struct snapshot_job {
    ob_space *space;
    const ob_pin *pin;
    ob_shard shard;
    saved *tensors;
    ob_safetensors header;
    ob_buffer note, put_ids, start;
} snapshot_job;

static ob_spec spec_of_part(const char *name, const ob_spec *whole, ob_shard shard)
{
    ob_part part = ob_part_of(name, whole, shard);
    ob_spec spec = *whole;
    if (part.size < ob_spec_size(whole)) {
        spec.rank = part.size > 0 ? spec.rank : 1;
        spec.shape[0] = part.rows;
        memset(spec.shape + spec.rank, 0, (OB_TENSOR_MAX_RANK - spec.rank) * sizeof *spec.shape);
    }
    return spec;
}

static bool add_to_note(ob_buffer *note, char before, uint64_t number)
{
    char text[24];
    size_t length = (size_t)snprintf(text, sizeof text, "%c%" PRIu64, before, number);
    uint8_t *at = ob_buffer_extend(note, length);
    return at != NULL && memcpy(at, text, length) != NULL;
}

static bool end_note(ob_buffer *note)
{
    uint8_t *end = ob_buffer_extend(note, 1);
    if (end != NULL)
        *end = '\0';
    return end != NULL;
}

static void add_tensor(snapshot_job *job, const char *name, ob_layer *const *history, const ob_spec *spec)
{
    saved *tensor = &job->tensors[job->header.count];
    tensor->history = history;
    tensor->spec = *spec;
    job->header.tensors[job->header.count++] = (ob_safetensors_tensor){
        name, {spec->type.code, spec->type.bits, spec->type.lanes}, (int32_t)spec->rank, .shape = tensor->spec.shape};
}

static bool add_stored(snapshot_job *job, ob_stored_tensor *stored)
{
    const ob_layer *value = ob_layer_at(stored->value, job->pin->version);
    bool succeeds = add_to_note(&job->note, ' ', value->version) && add_to_note(&job->put_ids, ' ', value->put_id);
    for (uint32_t i = 0; succeeds && job->shard.count > 1 && i < value->spec.rank; i++)
        succeeds = add_to_note(&job->note, ',', (uint64_t)value->spec.shape[i]);
    ob_spec spec = spec_of_part(stored->name, &value->spec, job->shard);
    add_tensor(job, stored->name, &stored->value, &spec);
    if (!succeeds || ob_layer_at(stored->state, job->pin->version) == NULL)
        return succeeds;
    char *name;
    if (asprintf(&name, OB_STATE_PREFIX "%s", stored->name) < 0)
        return false;
    job->tensors[job->header.count].state_name = name;
    spec.type = ob_rule_state_type(spec.type);
    add_tensor(job, name, &stored->state, &spec);
    return true;
}

static bool list_tensors(snapshot_job *job)
{
    size_t count;
    pthread_rwlock_rdlock(&job->space->lock);
    ob_stored_tensor **all = ob_space_list(job->space, job->pin->version, "", &count);
    job->tensors = calloc(2 * count + 1, sizeof *job->tensors);
    job->header.tensors = calloc(2 * count + 1, sizeof *job->header.tensors);
    bool succeeds = all != NULL && job->tensors != NULL && job->header.tensors != NULL;
    for (size_t i = 0; succeeds && i < count; i++)
        succeeds = add_stored(job, all[i]);
    pthread_rwlock_unlock(&job->space->lock);
    free(all);
    return succeeds && end_note(&job->note) && end_note(&job->put_ids);
}

bool ob_snapshot_write_layer(ob_folder_file *file, ob_space *space, ob_layer *const *history, const ob_pin *pin,
                             size_t size)
{
    uint8_t *piece = NULL;
    bool succeeds = true;
    for (size_t done = 0, run; succeeds && done < size; done += run) {
        run = ob_min(size - done, PIECE);
        pthread_rwlock_rdlock(&space->lock);
        const ob_layer *layer = ob_layer_at(*history, pin->version);
        if (layer->kind != OB_LAYER_WHOLE && (piece != NULL || (piece = malloc(PIECE)) != NULL))
            ob_layer_copy(layer, done, run, piece);
        const uint8_t *bytes = layer->kind == OB_LAYER_WHOLE ? layer->block.bytes + done : piece;
        pthread_rwlock_unlock(&space->lock);
        succeeds = bytes != NULL && ob_folder_file_write(file, bytes, run);
    }
    free(piece);
    return succeeds;
}

static bool write_file(ob_folder_file *file, const void *context)
{
    const snapshot_job *job = context;
    bool succeeds = ob_folder_file_write(file, job->start.bytes, job->start.size);
    for (size_t i = 0; succeeds && i < job->header.count; i++)
        succeeds =
            lseek(file->fd, (off_t)job->header.tensors[i].offset, SEEK_SET) >= 0 &&
            ob_snapshot_write_layer(file, job->space, job->tensors[i].history, job->pin, job->header.tensors[i].size);
    return succeeds;
}

static bool format_header(snapshot_job *job, ob_failure *failure)
{
    if (!list_tensors(job))
        return ob_fail_exhausted(failure);
    char facts[100];
    snprintf(facts, sizeof facts, "%d %" PRIu64 " %" PRIu64 " %u %u", FORMAT, job->pin->version, job->pin->put_id,
             job->shard.index, job->shard.count);
    ob_safetensors_note notes[] = {{FACTS_NOTE, facts},
                                   {SPACE_NOTE, job->space->name},
                                   {TENSORS_NOTE, (const char *)job->note.bytes},
                                   {PUT_IDS_NOTE, (const char *)job->put_ids.bytes}};
    job->header.metadata = notes;
    job->header.metadata_count = OB_COUNT(notes) - (job->shard.count <= 1);
    ob_error error;
    bool succeeds = ob_safetensors_format(&job->header, &job->start, &error) == OB_OK ||
                    ob_fail(failure, OB_STORE_DISK, "the space does not fit in a snapshot: %s", error.message);
    job->header.metadata = NULL;
    return succeeds;
}

bool ob_snapshot_can_hold(const ob_pin *pin)
{
    enum {
        LONGEST_ENTRY = 8 * OB_STORE_MAX_NAME + 2048
    }; /* with its sums and its notes, and every character escaped */
    return pin->tensor_count < OB_SAFETENSORS_MAX_HEADER / LONGEST_ENTRY;
}

bool ob_snapshot_save(ob_folder_file *file, const ob_pin *pin, ob_failure *failure)
{
    snapshot_job job = {file->space, pin, .shard = pin->shard};
    bool succeeds = format_header(&job, failure);
    file->size = job.start.size;
    for (size_t i = 0; i < job.header.count; i++)
        file->size += job.header.tensors[i].size;
    succeeds = succeeds && ob_folder_write(file, write_file, &job, failure);
    for (size_t i = 0; i < job.header.count; i++)
        free(job.tensors[i].state_name);
    free(job.tensors);
    free(job.header.tensors);
    ob_buffer_free(&job.note);
    ob_buffer_free(&job.put_ids);
    ob_buffer_free(&job.start);
    return succeeds;
}

static bool refuse(ob_failure *failure, const char *name)
{
    return ob_fail(failure, OB_STORE_DISK, "what it says of \"%.100s\" does not add up", name);
}

/* Reads `before` and a number. */
static bool take_number(const char **at, char before, uint64_t *number)
{
    char *end;
    if (before != '\0' && *(*at) != before)
        return false;
    *at += before != '\0';
    if (**at < '0' || **at > '9')
        return false;
    *number = strtoull(*at, &end, 10);
    *at = end;
    return true;
}

static bool load_layer(ob_space *space, int fd, const ob_safetensors_tensor *tensor, const ob_spec *whole,
                       const ob_spec *part, ob_layer **layer, ob_failure *failure)
{
    ob_error error;
    if (*layer != NULL || memcmp(&tensor->type, &part->type, sizeof part->type) != 0 ||
        tensor->size != ob_spec_size(part))
        return refuse(failure, tensor->name);
    return (*layer = ob_layer_new(&space->account, OB_LAYER_WHOLE, whole, failure)) != NULL &&
           ob_block_make(&space->account, tensor->size, false, &(*layer)->block, failure) &&
           (ob_safetensors_read_tensor(fd, tensor, (*layer)->block.bytes, &error) == OB_OK ||
            ob_fail(failure, OB_STORE_DISK, "%s", error.message));
}

static bool load_value(ob_space *space, int fd, const ob_safetensors_tensor *tensor, const char **note,
                       const char **put_ids, ob_failure *failure)
{
    ob_spec spec = {.type = {tensor->type.code, tensor->type.bits, tensor->type.lanes}};
    uint64_t version, number, put_id = 0;
    if (!take_number(note, ' ', &version) || (*put_ids != NULL && !take_number(put_ids, ' ', &put_id)) ||
        version > space->version || tensor->ndim > OB_TENSOR_MAX_RANK)
        return refuse(failure, tensor->name);
    for (; space->shard.count == 1 && spec.rank < (uint32_t)tensor->ndim; spec.rank++)
        spec.shape[spec.rank] = tensor->shape[spec.rank];
    while (spec.rank < OB_TENSOR_MAX_RANK && take_number(note, ',', &number))
        spec.shape[spec.rank++] = (int64_t)number;
    if (ob_spec_size(&spec) == SIZE_MAX || ob_space_find(space, tensor->name) != NULL)
        return refuse(failure, tensor->name);
    ob_spec part = spec_of_part(tensor->name, &spec, space->shard);
    ob_stored_tensor *stored = ob_name_check(tensor->name, OB_STORE_MAX_NAME, "tensor", failure)
                                   ? ob_space_add(space, tensor->name, failure)
                                   : NULL;
    if (stored == NULL || !load_layer(space, fd, tensor, &spec, &part, &stored->value, failure))
        return false;
    stored->value->version = version;
    stored->value->put_id = put_id;
    space->tensor_count++;
    return true;
}

static bool load_state(ob_space *space, int fd, const ob_safetensors_tensor *tensor, ob_failure *failure)
{
    ob_stored_tensor *stored = ob_space_find(space, tensor->name + strlen(OB_STATE_PREFIX));
    if (stored == NULL || !ob_rule_takes(&(ob_rule){.kind = OB_UPDATE_ADAGRAD}, stored->value->spec.type))
        return refuse(failure, tensor->name);
    ob_spec whole = stored->value->spec, part = spec_of_part(stored->name, &whole, space->shard);
    whole.type = part.type = ob_rule_state_type(whole.type);
    return load_layer(space, fd, tensor, &whole, &part, &stored->state, failure);
}

static bool is_state(const ob_safetensors_tensor *tensor)
{
    return strncmp(tensor->name, OB_STATE_PREFIX, strlen(OB_STATE_PREFIX)) == 0;
}

static int compare_for_loading(const void *a, const void *b)
{
    int order = is_state(a) - is_state(b);
    return order != 0 ? order
                      : strcmp(((const ob_safetensors_tensor *)a)->name, ((const ob_safetensors_tensor *)b)->name);
}

static bool load_tensors(ob_space *space, int fd, const ob_safetensors *header, ob_failure *failure)
{
    const char *facts = ob_safetensors_metadata(header, FACTS_NOTE),
               *note = ob_safetensors_metadata(header, TENSORS_NOTE),
               *put_ids = ob_safetensors_metadata(header, PUT_IDS_NOTE);
    uint64_t format, version, index, count;
    if (facts == NULL || !take_number(&facts, '\0', &format))
        return ob_fail(failure, OB_STORE_DISK, "it is no snapshot; `outboard store import` reads other files");
    if (format > FORMAT)
        return ob_folder_refuse_later(format, failure);
    if (format != FORMAT || note == NULL || !take_number(&facts, ' ', &version) ||
        !take_number(&facts, ' ', &space->put_id) || !take_number(&facts, ' ', &index) ||
        !take_number(&facts, ' ', &count) || count > OB_STORE_MAX_SERVERS || version > OB_LAST_VERSION ||
        (header->count > 0 && index >= count))
        return refuse(failure, FACTS_NOTE);
    space->version = version;
    space->shard = (ob_shard){(uint32_t)index, (uint32_t)count};
    if (header->count > 0)
        qsort(header->tensors, header->count, sizeof *header->tensors, compare_for_loading);
    for (size_t i = 0; i < header->count; i++) {
        const ob_safetensors_tensor *tensor = &header->tensors[i];
        if (!ob_loading_may_go_on(space, failure) ||
            !(is_state(tensor) ? load_state(space, fd, tensor, failure)
                               : load_value(space, fd, tensor, &note, &put_ids, failure)))
            return false;
    }
    return *note == '\0' || refuse(failure, TENSORS_NOTE);
}

bool ob_snapshot_load(ob_space *space, int fd, ob_failure *failure)
{
    ob_safetensors header = {0};
    ob_error error;
    bool succeeds = ob_safetensors_read(fd, "it", &header, &error) == OB_OK
                        ? load_tensors(space, fd, &header, failure)
                        : ob_fail(failure, OB_STORE_DISK, "%s", error.message);
    ob_safetensors_free(&header);
    return succeeds;
}
