#include "cli/run/symbols.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/compiler.h"

enum { LONGEST_NAME = 4096 };

static bool read_at(int fd, void *to, size_t size, uint64_t offset)
{
    return pread(fd, to, size, (off_t)offset) == (ssize_t)size;
}

static bool read_section(int fd, const Elf64_Ehdr *file, size_t index, Elf64_Shdr *section)
{
    return index < file->e_shnum && read_at(fd, section, sizeof *section, file->e_shoff + index * sizeof *section);
}

static bool find_table(int fd, const Elf64_Ehdr *file, uint32_t type, Elf64_Shdr *table)
{
    for (size_t i = 0; read_section(fd, file, i, table); i++)
        if (table->sh_type == type)
            return true;
    return false;
}

static bool find_function(int fd, const Elf64_Shdr *table, uint64_t offset, Elf64_Sym *found)
{
    static Elf64_Sym symbols[4096];
    for (size_t done = 0, size; done < table->sh_size; done += size) {
        size = ob_min(sizeof symbols, table->sh_size - done);
        if (!read_at(fd, symbols, size, table->sh_offset + done))
            return false;
        for (const Elf64_Sym *each = symbols; each < symbols + size / sizeof *symbols; each++) {
            if (ELF64_ST_TYPE(each->st_info) == STT_FUNC && offset - each->st_value < each->st_size) {
                *found = *each;
                return true;
            }
        }
    }
    return false;
}

/* A program that has C++ names has the C++ library too. */
static char *demangle(const char *symbol)
{
    static void *library;
    if (strncmp(symbol, "_Z", 2) != 0 || (library == NULL && (library = dlopen("libstdc++.so.6", RTLD_LAZY)) == NULL))
        return NULL;
    char *(*function)(const char *, char *, size_t *, int *);
    void *found = dlsym(library, "__cxa_demangle");
    memcpy(&function, &found, sizeof found);
    return function != NULL ? function(symbol, NULL, NULL, &(int){0}) : NULL;
}

static void cut_parameters(char *name)
{
    int depth = 0;
    for (char *c = strrchr(name, ')'); c != NULL && c > name; c--) {
        depth += (*c == ')') - (*c == '(');
        if (depth == 0) {
            *c = '\0';
            return;
        }
    }
}

void ob_symbol_find(const char *path, uint64_t offset, char *name, size_t capacity)
{
    char symbol[LONGEST_NAME] = "";
    Elf64_Ehdr file;
    Elf64_Shdr table, names;
    Elf64_Sym function;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 && read_at(fd, &file, sizeof file, 0) && memcmp(file.e_ident, ELFMAG, SELFMAG) == 0 &&
        (find_table(fd, &file, SHT_SYMTAB, &table) || find_table(fd, &file, SHT_DYNSYM, &table)) &&
        read_section(fd, &file, table.sh_link, &names) && find_function(fd, &table, offset, &function) &&
        pread(fd, symbol, sizeof symbol - 1, (off_t)(names.sh_offset + function.st_name)) < 0)
        symbol[0] = '\0';
    if (fd >= 0)
        close(fd);
    char *readable = demangle(symbol);
    if (readable != NULL)
        cut_parameters(readable);
    snprintf(name, capacity, "%s", readable != NULL ? readable : symbol);
    free(readable);
}
