#include "supervisor/orphaned_snapshots.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/quantity.h"
#include "store/service/folder.h"

static void quote_for_shell(const char *word, char *quoted)
{
    *quoted++ = '\'';
    for (; *word != '\0'; word++)
        quoted = *word == '\'' ? stpcpy(quoted, "'\\''") : mempcpy(quoted, word, 1);
    stpcpy(quoted, "'");
}

bool ob_orphaned_snapshots_report(const char *store_dir, const char *key_id, const char *whose)
{
    char path[PATH_MAX], real[PATH_MAX], quoted[4 * PATH_MAX];
    size_t spaces;
    uint64_t bytes;
    if (!ob_folder_find_key(store_dir, key_id, path, &spaces, &bytes))
        return false;
    quote_for_shell(realpath(path, real) != NULL ? real : path, quoted);
    ob_log_with((ob_log_fields){.event = "snapshots_remain"},
                "%s leaves the snapshots of %zu space%s (%s); to remove them: rm -r %s", whose, spaces,
                spaces == 1 ? "" : "s", ob_format_size(bytes).text, quoted);
    return true;
}

static bool is_known(const ob_supervisor *supervisor, const char *key_id)
{
    char id[OB_KEY_ID_DIGITS + 1];
    const ob_principal *each;
    TAILQ_FOREACH (each, &supervisor->principals, entry) {
        if (!ob_principal_make_id(each, id) || strcmp(id, key_id) == 0)
            return true;
    }
    return false;
}

void ob_orphaned_snapshots_report_all(const ob_supervisor *supervisor)
{
    const char *store_dir = supervisor->options.store_dir;
    DIR *listing = store_dir != NULL ? opendir(store_dir) : NULL;
    if (listing == NULL)
        return;
    for (const struct dirent *each; (each = readdir(listing)) != NULL;) {
        const char *id = each->d_name;
        if (strlen(id) == OB_KEY_ID_DIGITS && id[strspn(id, "0123456789abcdef")] == '\0' && !is_known(supervisor, id))
            ob_orphaned_snapshots_report(store_dir, id, "a key that is not in the list");
    }
    closedir(listing);
}
