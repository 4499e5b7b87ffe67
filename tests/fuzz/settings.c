/* What people type: settings, keys, addresses, quantities and command lines. Keys and addresses must also
 * survive being written and read again. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/quantity.h"
#include "cli/keys/key_list.h"
#include "cli/keys/key_terms.h"
#include "cli/via/words.h"
#include "fuzz.h"
#include "job/servers.h"
#include "job/settings_file.h"
#include "link/core/settings.h"
#include "supervisor/child/smi_queries.h"

#define DIGITS "00112233445566778899aabbccddeeff00112233445566778899AABBCCDDEEF"

static bool parse_settings(fuzz_input input)
{
    static ob_settings_file file;
    if (ob_settings_file_parse(input.bytes, input.size, "file", &file, &(ob_error){0}) != OB_OK)
        return false;
    for (const ob_setting *each = file.settings; each < file.settings + file.count; each++)
        CHECK(strpbrk(each->section, "\r\n") == NULL && strpbrk(each->name, "\r\n =") == NULL &&
              (each->value == NULL || strpbrk(each->value, "\r\n") == NULL));
    return true;
}

static bool read_key_list(const void *bytes, size_t size, ob_key_list *list)
{
    char path[32];
    int fd = fuzz_memory_file(bytes, size);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    ob_status status = ob_key_list_read(path, list, &(ob_error){0});
    close(fd);
    return status == OB_OK;
}

static bool parse_key_list(fuzz_input input)
{
    static ob_key_list list, again;
    char *text;
    size_t size;
    FILE *written = open_memstream(&text, &size);
    if (input.size <= OB_MAX_SETTINGS_FILE)
        ob_key_list_copy_without(fuzz_text(input), "a", written);
    fclose(written);
    free(text);
    if (!read_key_list(input.bytes, input.size, &list))
        return false;
    written = open_memstream(&text, &size);
    for (size_t i = 0; i < list.count; i++)
        ob_key_terms_write(&list.keys[i], written);
    fclose(written);
    CHECK(read_key_list(text, size, &again) && again.count == list.count);
    for (const ob_key_terms *a = list.keys, *b = again.keys; a < list.keys + list.count; a++, b++)
        CHECK(strcmp(a->name, b->name) == 0 && ob_secret_equal(&a->secret, &b->secret) && a->expires == b->expires &&
              strcmp(a->gpus, b->gpus) == 0 && a->memory == b->memory && a->sessions == b->sessions &&
              a->host_memory == b->host_memory && a->store == b->store);
    free(text);
    return true;
}

static bool parse_key(fuzz_input input)
{
    ob_secret key, again;
    if (!ob_key_parse((const char *)input.bytes, input.size, &key))
        return false;
    CHECK(ob_key_parse(ob_key_format(&key).text, OB_KEY_DIGITS, &again) && ob_secret_equal(&key, &again));
    return true;
}

/* Nothing here resolves or dials an address. */
static bool parse_addresses(fuzz_input input)
{
    static ob_servers servers;
    const char *text = fuzz_text(input);
    ob_address first, again;
    if (ob_address_parse(text, 1, &first))
        CHECK(ob_address_parse(ob_address_format(&first).text, 2, &again) && strcmp(first.host, again.host) == 0 &&
              first.port == again.port && first.scheme == again.scheme);
    return ob_servers_read(text, &servers, &(ob_error){0}) == OB_OK;
}

static bool parse_value(fuzz_input input)
{
    static const char *const names[] = {"lanes", "socket-buffer", "grace", "bind", "paths", "cpus"};
    const char *text = fuzz_text(input);
    char entry[OB_MAX_SETTING];
    uint64_t number;
    int64_t time;
    bool is_good = ob_parse_count(text, UINT32_MAX, &number);
    is_good |= ob_parse_size(text, &number) && isdigit(*ob_format_size(number).text);
    is_good |= ob_parse_duration(text, &time) && isdigit(*ob_format_duration(time).text);
    for (size_t i = 0; i < OB_COUNT(names); i++)
        is_good |= ob_link_settings_parse(&(ob_link_settings){0}, names[i], text, "flag", &(ob_error){0}) == OB_OK;
    ob_list_pick(text, input.size, entry);
    ob_servers_move_pci_id(entry, sizeof entry, text, 1);
    return is_good;
}

/* As --via splits its arguments, and as the server checks those for nvidia-smi. Nothing is run. */
static bool parse_command_line(fuzz_input input)
{
    static const ob_gpu_list gpus = {2, {{1, "GPU-11111111"}, {3, "GPU-33333333"}}};
    ob_words words = {0};
    char *arguments[OB_MAX_USER_WORDS + 3] = {0};
    bool is_good = ob_words_split(&words, fuzz_text(input), "flag", &(ob_error){0}) == OB_OK;
    for (size_t i = 0; is_good && i < words.count; i++)
        arguments[i] = words.list[i];
    is_good =
        is_good && ob_smi_first_refused(arguments) == NULL && ob_smi_keep_to(&gpus, arguments, &(ob_error){0}) == OB_OK;
    ob_words_free(&words);
    return is_good;
}

fuzz_parser *const fuzz_parsers[] = {parse_settings, parse_key_list,     parse_key, parse_addresses,
                                     parse_value,    parse_command_line, NULL};

void fuzz_make_seeds(void)
{
    static const uint16_t wide[] = u"\ufeffserver = \u00a0gpu\U0001F600\u2019\r\n";
    fuzz_seed(parse_settings, wide, sizeof wide - sizeof *wide);
    fuzz_seed_text(parse_settings, "\xef\xbb\xbfversion = 1\r\n# a\nexport OUTBOARD_SERVER='a:1' ; b\n[key  Add]\n"
                                   "--no-cache\nlanes: 4 # c\n");
    fuzz_seed_text(parse_key_list, "[a]\nkey = " DIGITS "0\nexpires = 2030-01-31\ngpus = 0, GPU-12345678\n"
                                   "memory = 1.5G\nsessions = 3\nhost-memory = unlimited\nstore-memory = 2G\n");
    fuzz_seed_text(parse_key_list, "[a]\nkey = " DIGITS "0\nexpires = 9998-12-31 12:00:00 -02:00\nmemory = unlimited\n"
                                   "[b@c]\nkey = " DIGITS "1\nexpires = never\ngpus = all\n");
    fuzz_seed_text(parse_key, "# a\n\"" DIGITS "0\"\r\n");
    static const char *const addresses[] = {"gpu", "TCP://gpu:80, rdma://[fe80::1%eth0]:9,::1", "unix:///no/such"};
    for (size_t i = 0; i < OB_COUNT(addresses); i++)
        fuzz_seed_text(parse_addresses, addresses[i]);
    static const char *const values[] = {"1.5 GiB", "90 minutes", "4", "0-3,8", "eth0,10.0.0.1", "a:1,[::1]:2"};
    for (size_t i = 0; i < OB_COUNT(values); i++)
        fuzz_seed_text(parse_value, values[i]);
    fuzz_seed_text(parse_command_line, "--query-gpu='name,memory.used' \"--format=csv\" -i \\1");
    fuzz_seed_text(parse_command_line, "-q -d MEMORY --id=3");
}
