#include "cli/nvidia_smi/pids.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "job/dial.h"
#include "protocol/process_ids.h"

#define DIGITS "0123456789"
#define BETWEEN_WORDS " ,\n"
#define BETWEEN_FIELDS ",\n"

enum { NO_COLUMN = INT_MAX };

static const char *value_of(char *const *arguments, const char *name)
{
    for (size_t length = strlen(name); *arguments != NULL; arguments++) {
        if (strncmp(*arguments, name, length) == 0 && ((*arguments)[length] == '=' || (*arguments)[length] == '\0'))
            return (*arguments)[length] == '=' ? *arguments + length + 1 : arguments[1];
    }
    return NULL;
}

/* Null past the last. */
static const char *find_column(const char *row, const char *separators, int column)
{
    row += strspn(row, separators);
    for (; column > 0 && *row != '\0'; column--) {
        row += strcspn(row, separators);
        row += strspn(row, separators);
    }
    return *row != '\0' ? row + strspn(row, " ") : NULL;
}

static int count_columns(const char *row, const char *separators)
{
    int count = 0;
    while (find_column(row, separators, count) != NULL)
        count++;
    return count;
}

static int column_named(const char *heading, const char *name)
{
    const char *each;
    for (int column = 0; (each = find_column(heading, BETWEEN_WORDS, column)) != NULL; column++) {
        if (strcspn(each, BETWEEN_WORDS) == strlen(name) && strncasecmp(each, name, strlen(name)) == 0)
            return column;
    }
    return NO_COLUMN;
}

/* A process's name may have commas, so the pid is counted from the side that it is not on. */
static int column_in_query(const char *fields)
{
    int pid = column_named(fields, "pid");
    bool follows_name = column_named(fields, "name") < pid || column_named(fields, "process_name") < pid;
    return pid != NO_COLUMN && follows_name ? pid - count_columns(fields, BETWEEN_WORDS) : pid;
}

/* After the date and the time, if they are asked for, and the GPU. */
static int column_in_monitor(char *const *arguments)
{
    const char *options = value_of(arguments, "-o");
    if (options == NULL && (options = value_of(arguments, "--options")) == NULL)
        options = "";
    return (strchr(options, 'D') != NULL) + (strchr(options, 'T') != NULL) + 1;
}

ob_smi_pids ob_smi_pids_start(size_t server, char *const *arguments)
{
    const char *fields = value_of(arguments, "--query-compute-apps");
    if (fields != NULL || (fields = value_of(arguments, "--query-accounted-apps")) != NULL)
        return (ob_smi_pids){server, BETWEEN_FIELDS, .column = column_in_query(fields)};
    bool is_monitor = arguments[0] != NULL && strcmp(arguments[0], "pmon") == 0;
    return (ob_smi_pids){server, BETWEEN_WORDS, .column = is_monitor ? column_in_monitor(arguments) : NO_COLUMN};
}

/* The plain report ends with a table of processes, from its heading to its lower edge. */
static void follow_table(ob_smi_pids *pids, const char *line)
{
    if (line[0] == '|' && !pids->is_table && strstr(line, "Process name") != NULL) {
        pids->is_table = true;
        pids->column = column_named(line, "PID");
    } else if (line[0] == '+' && pids->is_table) {
        pids->is_table = false;
        pids->column = NO_COLUMN;
    }
}

static const char *after(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

/* Where the line's pid would start, or null. */
static const char *find_pid(const ob_smi_pids *pids, const char *line)
{
    if (pids->column != NO_COLUMN)
        return find_column(line, pids->separators,
                           pids->column + (pids->column < 0 ? count_columns(line, pids->separators) : 0));
    const char *text = line + strspn(line, " \t"), *value = after(text, "Process ID");
    return value != NULL ? value + strspn(value, " :") : after(text, "<pid>");
}

/* Without an answer, every process counts as the server's own. */
static void list_sessions(ob_smi_pids *pids)
{
    ob_nvml_message request = ob_pids_request(&(uint64_t){0});
    if (pids->link == NULL &&
        ob_dial_from_environment(OB_REQUEST_NVML, &pids->link, &(ob_pass){0}, &(ob_error){0}) != OB_OK)
        pids->link = NULL;
    if (pids->link == NULL || ob_nvml_send(pids->link, &request) != OB_OK ||
        ob_nvml_receive(pids->link, &pids->sessions) != OB_OK)
        pids->sessions = (ob_nvml_message){0};
    pids->has_asked = true;
}

static void write_line(ob_smi_pids *pids, const char *line, size_t size, FILE *output)
{
    follow_table(pids, line);
    const char *pid = find_pid(pids, line);
    size_t digits = pid != NULL ? strspn(pid, DIGITS) : 0;
    if (digits == 0 || strchr(BETWEEN_WORDS "<", pid[digits]) == NULL) {
        fwrite(line, 1, size, output);
        return;
    }
    if (!pids->has_asked)
        list_sessions(pids);
    /* Where it is padded it stays aligned to the right, behind one space at least. */
    const char *start = pid;
    while (start - line >= 2 && start[-1] == ' ' && start[-2] == ' ')
        start--;
    fwrite(line, 1, (size_t)(start - line), output);
    fprintf(output, "%*u", start < pid ? (int)(pid + digits - start) : 0,
            ob_pid_for_client(pids->sessions.parts[0], pids->server, (uint32_t)strtoul(pid, NULL, 10)));
    fwrite(pid + digits, 1, size - (size_t)(pid + digits - line), output);
}

static bool end_line(ob_smi_pids *pids, FILE *output)
{
    uint8_t *end = ob_buffer_extend(&pids->unfinished, 1);
    if (end == NULL)
        return false;
    *end = '\0';
    write_line(pids, (const char *)pids->unfinished.bytes, pids->unfinished.size - 1, output);
    pids->unfinished.size = 0;
    return true;
}

/* A loop may run for longer than any session. */
static void forget_sessions(ob_smi_pids *pids)
{
    free(pids->sessions.storage);
    pids->sessions = (ob_nvml_message){0};
    pids->has_asked = false;
}

bool ob_smi_pids_write(ob_smi_pids *pids, const char *bytes, size_t size, FILE *output)
{
    forget_sessions(pids);
    for (size_t length; size > 0; bytes += length, size -= length) {
        const char *newline = memchr(bytes, '\n', size);
        length = newline != NULL ? (size_t)(newline + 1 - bytes) : size;
        uint8_t *to = ob_buffer_extend(&pids->unfinished, length);
        if (to == NULL)
            return false;
        memcpy(to, bytes, length);
        if (newline != NULL && !end_line(pids, output))
            return false;
    }
    return fflush(output) == 0 && !ferror(output);
}

bool ob_smi_pids_finish(ob_smi_pids *pids, FILE *output)
{
    bool written = end_line(pids, output) && fflush(output) == 0 && !ferror(output);
    forget_sessions(pids);
    ob_buffer_free(&pids->unfinished);
    if (pids->link != NULL)
        ob_link_close(pids->link);
    return written;
}
