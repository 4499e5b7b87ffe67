#include "supervisor/cache/cache_files.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"

enum { SAFELY = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, OPEN_FOLDERS = 8 };

ob_path ob_path_join(const char *folder, const char *name)
{
    ob_path path;
    if (snprintf(path.text, sizeof path.text, "%s/%s", folder, name) >= (int)sizeof path.text)
        path.text[0] = '\0';
    return path;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind;
    return place->level == 0 || remove(path) == 0 || errno == ENOENT ? 0 : -1;
}

bool ob_empty_tree(const char *path)
{
    return nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) == 0 || errno == ENOENT;
}

bool ob_remove_tree(const char *path)
{
    return ob_empty_tree(path) && (remove(path) == 0 || errno == ENOENT);
}

ob_path ob_note_read(const char *folder, const char *name)
{
    ob_path note = {""};
    int fd = open(ob_path_join(folder, name).text, O_RDONLY | SAFELY);
    if (fd >= 0) {
        if (read(fd, note.text, sizeof note.text - 1) < 0)
            note.text[0] = '\0';
        close(fd);
    }
    return note;
}

bool ob_note_write(const char *folder, const char *name, const char *text)
{
    int fd = open(ob_path_join(folder, name).text, O_WRONLY | O_CREAT | O_TRUNC | SAFELY, S_IRUSR | S_IWUSR);
    if (fd < 0)
        return false;
    bool written = ob_fd_write(fd, text, strlen(text));
    return close(fd) == 0 && written;
}
