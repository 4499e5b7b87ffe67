#include "supervisor/bequest.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"

/* Raise it only if an older release would misread a bequest. It ignores the members that it does not know. */
enum { FORMAT_VERSION = 1 };

enum { MOST_BYTES = 64 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a number of any size is the start of a uint64_t");

void ob_bequest_begin(ob_bequest_draft *draft)
{
    ob_json_begin(&draft->json);
    draft->root = yyjson_mut_obj(draft->json.doc);
    yyjson_mut_obj_add_uint(draft->json.doc, draft->root, "version", FORMAT_VERSION);
    ob_json_add_text(&draft->json, draft->root, "release", OB_VERSION_STRING);
    draft->descriptors = yyjson_mut_obj_add_arr(draft->json.doc, draft->root, "descriptors");
}

static void put_field(ob_json *json, yyjson_mut_val *to, const ob_field *field, const void *value)
{
    uint64_t number = 0;
    char digits[2 * MOST_BYTES + 1];
    switch (field->kind) {
    case OB_FIELD_NUMBER:
        memcpy(&number, value, field->size);
        yyjson_mut_obj_add_uint(json->doc, to, field->name, number);
        break;
    case OB_FIELD_FLAG:
        yyjson_mut_obj_add_bool(json->doc, to, field->name, *(const bool *)value);
        break;
    case OB_FIELD_TEXT:
        ob_json_add_text(json, to, field->name, value);
        break;
    case OB_FIELD_BYTES:
        if (OPENSSL_buf2hexstr_ex(digits, sizeof digits, NULL, value, field->size, '\0') == 1)
            ob_json_add_text(json, to, field->name, digits);
        else
            json->ran_out = true;
    }
}

void ob_bequest_put(ob_bequest_draft *draft, yyjson_mut_val *to, const ob_field *fields, const void *from)
{
    for (; fields->name != NULL; fields++)
        put_field(&draft->json, to, fields, (const char *)from + fields->offset);
}

void ob_bequest_put_words(ob_bequest_draft *draft, const char *name, char *const *words)
{
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(draft->json.doc, draft->root, name);
    for (; *words != NULL; words++)
        yyjson_mut_arr_add_str(draft->json.doc, list, *words);
}

void ob_bequest_put_descriptor(ob_bequest_draft *draft, yyjson_mut_val *to, const char *name, int fd)
{
    if (fd < 0)
        return;
    yyjson_mut_obj_add_int(draft->json.doc, to, name, fd);
    yyjson_mut_arr_add_int(draft->json.doc, draft->descriptors, fd);
}

void ob_bequest_put_listener(ob_bequest_draft *draft, yyjson_mut_val *list, const ob_address *address, int socket)
{
    yyjson_mut_val *made = yyjson_mut_arr_add_obj(draft->json.doc, list);
    ob_json_add_text(&draft->json, made, "address", ob_address_format(address).text);
    ob_bequest_put_descriptor(draft, made, "socket", socket);
}

ob_status ob_bequest_end(ob_bequest_draft *draft, ob_bequest *made, ob_error *error)
{
    char *text = ob_json_end(&draft->json, draft->root, YYJSON_WRITE_ALLOW_INVALID_UNICODE); /* it holds paths */
    if (text == NULL)
        return ob_error_no_memory(error);
    int file = memfd_create("outboard-bequest", MFD_CLOEXEC);
    bool is_written = file >= 0 && ob_fd_write(file, text, strlen(text));
    int cause = errno;
    explicit_bzero(text, strlen(text));
    free(text);
    if (is_written)
        return ob_bequest_open(file, made, error);
    if (file >= 0)
        close(file);
    return ob_error_set(error, OB_SYSTEM, "its state could not be written down (%s); raise the server's limits",
                        strerror(cause));
}

static void set_flags(const ob_bequest *bequest, int flags)
{
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_obj_get(bequest->root, "descriptors"));
    while (yyjson_arr_iter_has_next(&each))
        fcntl(yyjson_get_int(yyjson_arr_iter_next(&each)), F_SETFD, flags);
    fcntl(bequest->file, F_SETFD, flags);
}

void ob_bequest_execute(const ob_bequest *bequest, int program, char *const *arguments, char *const *environment,
                        const char *failure)
{
    char where[sizeof OB_ENV_BEQUEST + 16], why[sizeof OB_ENV_RESTART_FAILURE + sizeof(ob_error)];
    snprintf(where, sizeof where, OB_ENV_BEQUEST "=%d", bequest->file);
    snprintf(why, sizeof why, OB_ENV_RESTART_FAILURE "=%s", failure != NULL ? failure : "");
    size_t count = 0;
    while (environment[count] != NULL)
        count++;
    char **variables = calloc(count + 3, sizeof *variables);
    if (variables == NULL)
        return;
    memcpy(variables, environment, count * sizeof *variables);
    variables[count] = where;
    variables[count + 1] = failure != NULL ? why : NULL;
    set_flags(bequest, 0);
    fexecve(program, arguments, variables);
    int cause = errno;
    set_flags(bequest, FD_CLOEXEC);
    free(variables);
    errno = cause;
}

ob_status ob_bequest_open(int file, ob_bequest *bequest, ob_error *error)
{
    struct stat facts;
    char *text = fstat(file, &facts) == 0 ? mmap(NULL, facts.st_size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    *bequest = (ob_bequest){.file = file};
    if (text != MAP_FAILED) {
        bequest->doc = yyjson_read(text, facts.st_size, YYJSON_READ_ALLOW_INVALID_UNICODE);
        bequest->root = yyjson_doc_get_root(bequest->doc);
        munmap(text, facts.st_size);
    }
    uint64_t version = yyjson_get_uint(yyjson_obj_get(bequest->root, "version"));
    if (version == FORMAT_VERSION) {
        set_flags(bequest, FD_CLOEXEC);
        return OB_OK;
    }
    ob_bequest_close(bequest, false);
    if (version < FORMAT_VERSION)
        return ob_error_set(error, OB_SYSTEM, "the running server's state cannot be read; raise the server's limits");
    return ob_error_set(error, OB_VERSION,
                        "release " OB_VERSION_STRING " is too old to take over; stop the server, and start it again");
}

static void get_field(yyjson_val *value, const ob_field *field, void *to)
{
    uint64_t number = yyjson_get_uint(value);
    const char *text = yyjson_is_str(value) ? yyjson_get_str(value) : "";
    switch (field->kind) {
    case OB_FIELD_NUMBER:
        memcpy(to, &number, field->size);
        break;
    case OB_FIELD_FLAG:
        *(bool *)to = yyjson_get_bool(value);
        break;
    case OB_FIELD_TEXT:
        snprintf(to, field->size, "%s", text);
        break;
    case OB_FIELD_BYTES:
        if (OPENSSL_hexstr2buf_ex(to, field->size, &(size_t){0}, text, '\0') != 1)
            memset(to, 0, field->size);
    }
}

void ob_bequest_get(yyjson_val *from, const ob_field *fields, void *to)
{
    for (; fields->name != NULL; fields++) {
        yyjson_val *value = yyjson_obj_get(from, fields->name);
        if (value != NULL)
            get_field(value, fields, (char *)to + fields->offset);
    }
}

int ob_bequest_descriptor(yyjson_val *from, const char *name)
{
    yyjson_val *value = yyjson_obj_get(from, name);
    return yyjson_is_int(value) ? yyjson_get_int(value) : -1;
}

int ob_bequest_copy_descriptor(yyjson_val *from, const char *name)
{
    return fcntl(ob_bequest_descriptor(from, name), F_DUPFD_CLOEXEC, 0);
}

bool ob_bequest_get_address(yyjson_val *listener, ob_address *address)
{
    const char *text = yyjson_get_str(yyjson_obj_get(listener, "address"));
    return text != NULL && ob_address_parse(text, 0, address);
}

void ob_bequest_close(ob_bequest *bequest, bool closes_descriptors)
{
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_obj_get(bequest->root, "descriptors"));
    while (closes_descriptors && yyjson_arr_iter_has_next(&each))
        close(yyjson_get_int(yyjson_arr_iter_next(&each)));
    close(bequest->file);
    yyjson_doc_free(bequest->doc);
    *bequest = (ob_bequest){.file = -1};
}
