/* `outboard store`, and its commands that need no file. */
#include "cli/store/store.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/quantity.h"
#include "cli/options/commands.h"
#include "cli/options/nearest.h"
#include "cli/options/options.h"

enum { WIDEST_NAME_COLUMN = 64 };

static void describe(yyjson_mut_doc *doc, yyjson_mut_val *entry, const ob_tensor *tensor)
{
    yyjson_mut_obj_add_str(doc, entry, "name", tensor->name);
    yyjson_mut_obj_add_strcpy(doc, entry, "dtype", ob_type_name(tensor->type));
    yyjson_mut_obj_add_val(doc, entry, "shape", yyjson_mut_arr_with_sint64(doc, tensor->shape, tensor->rank));
    yyjson_mut_obj_add_uint(doc, entry, "bytes", ob_tensor_size(tensor));
    yyjson_mut_obj_add_uint(doc, entry, "version", tensor->version);
}

static void print_table(const ob_tensor *tensors, size_t count)
{
    size_t width = strlen("NAME");
    for (size_t i = 0; i < count; i++)
        width = ob_max(width, ob_min(strlen(tensors[i].name), WIDEST_NAME_COLUMN));
    printf("%-*s  %-16s %9s %17s  %s\n", (int)width, "NAME", "TYPE", "SIZE", "VERSION", "SHAPE");
    for (const ob_tensor *each = tensors; each < tensors + count; each++) {
        printf("%-*s  %-16s %9s %17" PRIu64 "  [", (int)width, each->name, ob_type_name(each->type),
               ob_format_decimal_size((double)ob_tensor_size(each)).text, each->version);
        for (uint32_t i = 0; i < each->rank; i++)
            printf("%s%" PRId64, i > 0 ? ", " : "", each->shape[i]);
        puts("]");
    }
}

static void list(ob_store_job *job)
{
    ob_tensor *tensors;
    size_t count;
    ob_store_call call = {.struct_size = sizeof call};
    ob_store_job_connect(job);
    ob_store_job_check(ob_store_list(job->store, job->operands[0], &tensors, &count, &call));
    if (ob_flags.json != NULL) {
        ob_json json;
        ob_json_begin(&json);
        yyjson_mut_val *listing = yyjson_mut_obj(json.doc);
        yyjson_mut_obj_add_uint(json.doc, listing, "version", call.version);
        yyjson_mut_val *entries = yyjson_mut_obj_add_arr(json.doc, listing, "tensors");
        for (size_t i = 0; i < count; i++)
            describe(json.doc, yyjson_mut_arr_add_obj(json.doc, entries), &tensors[i]);
        ob_store_job_print_json(job, &json, listing);
    } else {
        print_table(tensors, count);
    }
    ob_store_free(tensors);
}

static void remove_named(ob_store_job *job)
{
    size_t count = 0;
    while (job->operands[count] != NULL)
        count++;
    ob_tensor *tensors = ob_store_job_allocate(count, sizeof *tensors);
    for (size_t i = 0; i < count; i++)
        tensors[i].name = job->operands[i];
    ob_store_call call = {.struct_size = sizeof call};
    ob_store_job_connect(job);
    ob_store_job_check(ob_store_describe(job->store, tensors, count, NULL));
    ob_store_job_check(ob_store_remove(job->store, (const char *const *)job->operands, count, &call));
    ob_store_job_report_write(job, "removed", tensors, count, call.version);
    free(tensors);
}

static void snapshot(ob_store_job *job)
{
    ob_store_call call = {.struct_size = sizeof call};
    ob_store_job_connect(job);
    ob_store_job_check(ob_store_snapshot(job->store, &call));
    printf(ob_flags.json != NULL ? "{\"version\":%" PRIu64 "}\n" : "version %" PRIu64 " is on the server's disk\n",
           call.version);
}

typedef struct command {
    const char *name;
    void (*run)(ob_store_job *job);
    const char *operands;
    size_t least, most;
    const char *summary;
} command;

static const command commands[] = {
    {"ls", list, "[PREFIX]", 0, 1, "list the tensors, or those whose names start so"},
    {"put", ob_store_put_file, "NAME FILE", 2, 2, "store a .npy file, or raw bytes, as one tensor; - is stdin"},
    {"get", ob_store_get_file, "NAME FILE", 2, 2, "write one tensor as .npy, .safetensors or raw bytes; - is stdout"},
    {"rm", remove_named, "NAME...", 1, SIZE_MAX, "delete tensors"},
    {"import", ob_store_import_file, "FILE", 1, 1, "store a safetensors file, or a checkpoint's index or folder"},
    {"export", ob_store_export_file, "FILE", 1, 1, "write the tensors as one safetensors file"},
    {"snapshot", snapshot, "", 0, 0, "save the newest version as one file on the server's disk"},
};

static int run(const command *chosen, char **arguments)
{
    ob_store_job job = {0};
    char name[32];
    snprintf(name, sizeof name, "store %s", chosen->name);
    job.operands = ob_options_parse_mixed(&(ob_usage){name, chosen->operands, chosen->summary}, arguments);
    size_t given = 0;
    while (job.operands[given] != NULL)
        given++;
    if (given < chosen->least || given > chosen->most)
        ob_store_job_fail(OB_EXIT_USAGE, "usage: outboard %s [OPTION]... %s", name, chosen->operands);
    chosen->run(&job);
    ob_store_close(job.store);
    if (fflush(stdout) != 0 || ferror(stdout))
        ob_store_job_fail(EXIT_FAILURE, "cannot write the output (%s)", strerror(errno));
    return EXIT_SUCCESS;
}

int ob_command_store(char **arguments)
{
    const char *typed = arguments[0];
    if (typed == NULL || strcmp(typed, "--help") == 0 || strcmp(typed, "-h") == 0) {
        FILE *to = typed != NULL ? stdout : stderr;
        fputs("Lists, reads and writes the tensors that a server keeps.\n\n", to);
        for (const command *each = commands; each < commands + OB_COUNT(commands); each++)
            fprintf(to, "  outboard store %s %-*s%s\n", each->name, 15 - (int)strlen(each->name), each->operands,
                    each->summary);
        fputs("\n`outboard store COMMAND --help` lists a command's options.\n", to);
        return typed != NULL ? EXIT_SUCCESS : OB_EXIT_USAGE;
    }
    ob_nearest nearest = {.typed = typed};
    for (size_t i = 0; i < OB_COUNT(commands); i++) {
        ob_nearest_offer(&nearest, commands[i].name);
        if (strcmp(typed, commands[i].name) == 0)
            return run(&commands[i], arguments + 1);
    }
    if (typed[0] == '-')
        ob_store_job_fail(OB_EXIT_USAGE, "options follow the command, as in `outboard store ls %.100s`", typed);
    ob_store_job_fail(OB_EXIT_USAGE, "unknown command \"store %.100s\"; the nearest is store %s", typed, nearest.name);
}
