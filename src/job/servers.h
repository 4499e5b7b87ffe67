/* The servers of a job, in the order of `--server a,b`, and the key for each. */
#pragma once

#include "job/key.h"
#include "link/core/address.h"
#include "protocol/window.h"

enum { OB_MAX_SERVERS = OB_WINDOW_COUNT };

typedef struct ob_servers {
    size_t count;
    ob_address addresses[OB_MAX_SERVERS];
    ob_key keys[OB_MAX_SERVERS];
} ob_servers;

/* Those that `flag` lists, or else (when it is null) the environment. */
ob_status ob_servers_read(const char *flag, ob_servers *servers, ob_error *error);

/* For the shims: those of the environment, or else of fallback.h. */
ob_status ob_servers_of_process(ob_servers *servers, ob_error *error);

/* As ob_key_load, where each source may also be a list with an entry for each server. */
ob_status ob_servers_load_keys(const char *path, ob_servers *servers, ob_error *error);

/* Puts the servers and their keys in the environment. False when out of memory. */
bool ob_servers_export(const ob_servers *servers);

/* The same, under other variables. With a null `key`, the keys are left out. */
bool ob_servers_export_as(const ob_servers *servers, const char *server, const char *key, const char *key_file);

/* Copies a list's first entry without the spaces around it, and returns the rest. */
const char *ob_servers_take_entry(const char *list, char entry[PATH_MAX]);

/* Reads the addresses of the first `servers->count` entries. A message says that the list came from `origin`. */
ob_status ob_servers_parse_entries(const char *origin, const char *list, ob_servers *servers, ob_error *error);

/* Says which of the environment's servers `ob_servers_chosen` means. A list is refused until this is called. */
void ob_servers_choose(size_t index);
ob_status ob_servers_chosen(ob_address *server, ob_key *key, ob_error *error);

/* Like machines have like PCI ids, which programs take to be unique. So each server's domains are moved apart. Doing it
 * twice gives the first domain back. */
static inline unsigned ob_servers_move_pci_domain(unsigned domain, size_t server)
{
    return domain ^ (unsigned)(server << 12);
}

/* The same for [DOMAIN:]BUS:DEVICE.FUNCTION. `to` may be `id`. */
void ob_servers_move_pci_id(char *to, size_t capacity, const char *id, size_t server);
