#include "server/progress/core_dump_file.h"

#include <dirent.h>
#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"

enum { POLL_MICROSECONDS = 20000, PATIENCE_SECONDS = 30, PATIENCE_SECONDS_IF_CLOSED = 1 };

static bool read_at(int file, void *to, size_t size, uint64_t offset)
{
    return pread(file, to, size, (off_t)offset) == (ssize_t)size;
}

/* Late bytes of a dump that was sent and discarded come after a hole, and begin nothing. */
bool ob_core_dump_file_is_begun(int file)
{
    char first;
    return read_at(file, &first, sizeof first, 0) && first != 0;
}

static bool lies_within(uint64_t offset, uint64_t length, uint64_t size)
{
    return offset <= size && length <= size - offset;
}

/* The header comes first, and says where the tables will be. */
static bool holds_all_that_it_lists(int file, uint64_t size)
{
    Elf64_Ehdr head;
    Elf64_Shdr section;
    if (!read_at(file, &head, sizeof head, 0) || memcmp(head.e_ident, ELFMAG, SELFMAG) != 0 || head.e_shoff == 0 ||
        !lies_within(head.e_phoff, (uint64_t)head.e_phnum * head.e_phentsize, size) ||
        !read_at(file, &section, sizeof section, head.e_shoff))
        return false;
    uint64_t count = head.e_shnum != 0 ? head.e_shnum : section.sh_size; /* where a large count is kept */
    for (uint64_t i = 1; i < count; i++) {
        if (!read_at(file, &section, sizeof section, head.e_shoff + i * sizeof section) ||
            (section.sh_type != SHT_NOBITS && !lies_within(section.sh_offset, section.sh_size, size)))
            return false;
    }
    return true;
}

static bool may_be_open_for_the_driver(int file, const struct stat *own)
{
    DIR *descriptors = opendir("/proc/self/fd");
    if (descriptors == NULL)
        return true;
    bool found = false;
    for (const struct dirent *entry; !found && (entry = readdir(descriptors)) != NULL;) {
        int other = (int)strtol(entry->d_name, NULL, 10);
        struct stat its;
        found = other != file && fstat(other, &its) == 0 && its.st_dev == own->st_dev && its.st_ino == own->st_ino;
    }
    closedir(descriptors);
    return found;
}

bool ob_core_dump_file_await_end(int file)
{
    off_t size = -1;
    int64_t grew_at = 0;
    for (struct stat now; fstat(file, &now) == 0; usleep(POLL_MICROSECONDS)) {
        if (now.st_size != size) {
            size = now.st_size;
            grew_at = ob_now();
            continue;
        }
        bool is_open = may_be_open_for_the_driver(file, &now);
        if (holds_all_that_it_lists(file, (uint64_t)size))
            return true;
        bool is_overdue = ob_now() - grew_at > (is_open ? PATIENCE_SECONDS : PATIENCE_SECONDS_IF_CLOSED) * OB_SECOND;
        if (is_overdue && fstat(file, &now) == 0 && now.st_size == size)
            break;
    }
    return false;
}
