/* usage: store_client [SPACE [OWNER]]
 * A client for tests of the server. It answers each line of its input with one of "ok NUMBER" or "RESULT MESSAGE":
 *
 *     put NAME VALUE KIB   get NAME   add NAME VALUE   remove NAME   pin   wait VERSION   snapshot   sync   bytes limit
 *     share KEY ACCESS     join INDEX (of "zero" and "one")          barrier              save NAME KIB (for ever) */
#include <inttypes.h>
#include <outboard/store.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static ob_store *store;

static ob_store_result put(const char *name, int64_t value, int64_t kib, ob_store_call *call)
{
    int64_t rows = kib * 1024 / (int64_t)sizeof value, *values = malloc((size_t)rows * sizeof value + 1);
    for (int64_t i = 0; i < rows; i++)
        values[i] = value;
    ob_store_result result =
        ob_store_put(store, &(ob_tensor){name, values, .type = {OB_TYPE_INT, 64, 1}, 1, .shape = {rows}}, 1, call);
    free(values);
    return result;
}

/* The value that all its elements have, or -1. */
static ob_store_result get(const char *name, int64_t *value)
{
    ob_tensor tensor = {.name = name};
    ob_store_result result = ob_store_get(store, &tensor, 1, NULL);
    const int64_t *values = tensor.data;
    for (int64_t i = 0; result == OB_STORE_OK && i < tensor.shape[0]; i++)
        *value = i == 0 || values[i] == *value ? values[i] : -1;
    ob_store_free(tensor.data);
    return result;
}

static ob_store_result save_for_ever(const char *name, int64_t kib)
{
    ob_store_result result;
    for (int64_t value = 1;; value++) {
        if ((result = put(name, value, kib, NULL)) != OB_STORE_OK ||
            (result = ob_store_snapshot(store, NULL)) != OB_STORE_OK)
            return result;
        printf("ok %" PRId64 "\n", value);
    }
}

static ob_store_result obey(const char *verb, const char *name, int64_t first, int64_t second, int64_t *answer)
{
    ob_store_call call = {.struct_size = sizeof call};
    ob_store_usage usage = {.struct_size = sizeof usage};
    ob_store_result result = OB_STORE_INVALID;
    if (strcmp(verb, "get") == 0)
        return get(name, answer);
    if (strcmp(verb, "put") == 0)
        result = put(name, first, second, &call);
    else if (strcmp(verb, "add") == 0)
        result =
            ob_store_send(store, &(ob_tensor){name, &first, &second, .type = {OB_TYPE_INT, 64, 1}, 1, .shape = {1}}, 1,
                          &(ob_store_update){sizeof(ob_store_update), .rule = OB_UPDATE_ADD}, &call);
    else if (strcmp(verb, "remove") == 0)
        result = ob_store_remove(store, &name, 1, &call);
    else if (strcmp(verb, "pin") == 0)
        result = ob_store_pin_newest(store, &(ob_store_pin *){0});
    else if (strcmp(verb, "wait") == 0)
        result = ob_store_wait(store, strtoull(name, NULL, 10), OB_FOREVER, &call);
    else if (strcmp(verb, "snapshot") == 0)
        result = ob_store_snapshot(store, &call);
    else if (strcmp(verb, "sync") == 0)
        result = ob_store_sync(store, &call);
    else if (strcmp(verb, "save") == 0)
        result = save_for_ever(name, first);
    else if (strcmp(verb, "bytes") == 0 || strcmp(verb, "limit") == 0)
        result = ob_store_measure(store, &usage);
    else if (strcmp(verb, "share") == 0)
        result = ob_store_share(store, name, (ob_store_access)first);
    else if (strcmp(verb, "join") == 0)
        result = ob_store_join(store, (const char *[]){"zero", "one"}, 2, strtoull(name, NULL, 10));
    else if (strcmp(verb, "barrier") == 0)
        result = ob_store_barrier(store, OB_FOREVER, &call);
    *answer = (int64_t)(strcmp(verb, "limit") == 0 ? usage.limit : call.version + usage.bytes);
    return result;
}

static void say(ob_store_result result, int64_t answer)
{
    if (result == OB_STORE_OK)
        printf("ok %" PRId64 "\n", answer);
    else
        printf("%d %s\n", result, ob_last_error());
}

int main(int count, char **arguments)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    ob_store_options options = {sizeof options, .space = count > 1 ? arguments[1] : NULL,
                                .owner = count > 2 ? arguments[2] : NULL};
    say(ob_store_open(&options, &store), 0);
    for (char line[256]; store != NULL && fgets(line, sizeof line, stdin) != NULL;) {
        const char *words[4];
        for (size_t i = 0; i < 4; i++) {
            const char *word = strtok(i == 0 ? line : NULL, " \n");
            words[i] = word != NULL ? word : "0";
        }
        int64_t answer = 0;
        ob_store_result result =
            obey(words[0], words[1], strtoll(words[2], NULL, 10), strtoll(words[3], NULL, 10), &answer);
        say(result, answer);
    }
    ob_store_close(store);
}
