#include "cli/via/words.h"

#include <ctype.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"

static void *insist(void *memory)
{
    if (memory == NULL) {
        ob_log("out of memory; raise this process's limit");
        _exit(EXIT_FAILURE);
    }
    return memory;
}

void ob_words_format(ob_words *words, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *word;
    int length = vasprintf(&word, format, values);
    va_end(values);
    words->list = insist(reallocarray(words->list, words->count + 2, sizeof(char *)));
    words->list[words->count++] = insist(length >= 0 ? word : NULL);
    words->list[words->count] = NULL;
}

void ob_words_extend(ob_words *words, const char *const *more)
{
    for (; more != NULL && *more != NULL; more++)
        ob_words_format(words, "%s", *more);
}

/* Returns what follows the word, or null if a quote is left open. */
static const char *read_word(const char *text, char *word)
{
    char quote = '\0';
    for (; *text != '\0' && (quote != '\0' || !isspace((unsigned char)*text)); text++) {
        if (*text == '\\' && text[1] != '\0' && (quote == '\0' || (quote == '"' && strchr("\"\\", text[1]) != NULL)))
            *word++ = *++text;
        else if (*text == quote)
            quote = '\0';
        else if (quote == '\0' && (*text == '"' || *text == '\''))
            quote = *text;
        else
            *word++ = *text;
    }
    *word = '\0';
    return quote == '\0' ? text : NULL;
}

ob_status ob_words_split(ob_words *words, const char *text, const char *flag, ob_error *error)
{
    char word[4096];
    if (text != NULL && strlen(text) >= sizeof word)
        return ob_error_set(error, OB_INVALID, "%s is longer than %zu bytes; shorten it", flag, sizeof word - 1);
    while (text != NULL && *(text += strspn(text, " \t\r\n\f\v")) != '\0') {
        if ((text = read_word(text, word)) == NULL)
            return ob_error_set(error, OB_INVALID, "%s has a quote that is not closed; close it", flag);
        if (words->count == OB_MAX_USER_WORDS)
            return ob_error_set(error, OB_INVALID, "%s has more than %d words; give fewer", flag, OB_MAX_USER_WORDS);
        OB_WORDS_ADD(words, word);
    }
    return OB_OK;
}

void ob_words_free(ob_words *words)
{
    for (size_t i = 0; i < words->count; i++)
        free(words->list[i]);
    free(words->list);
    *words = (ob_words){0};
}

static void read_back(int file, char *text, size_t capacity)
{
    ssize_t size = pread(file, text, capacity - 1, 0);
    while (size > 0 && isspace((unsigned char)text[size - 1]))
        size--;
    text[size > 0 ? size : 0] = '\0';
}

static int run_on_files(char **command, const int *files)
{
    sighandler_t inherited = signal(SIGCHLD, SIG_DFL);
    int status = -1;
    pid_t child = fork();
    if (child == 0) {
        for (int fd = 0; fd <= STDERR_FILENO; fd++)
            dup2(files[fd], fd);
        execvp(command[0], command);
        dprintf(STDERR_FILENO, "%s; install it, or put it on the PATH", strerror(errno));
        _exit(EXIT_FAILURE);
    }
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    signal(SIGCHLD, inherited);
    return status;
}

ob_status ob_words_run(ob_words *command, const char *input, char *output, size_t capacity, ob_error *error)
{
    int files[STDERR_FILENO + 1];
    for (size_t i = 0; i < OB_COUNT(files); i++)
        files[i] = ob_fd_above_stdio(memfd_create("outboard-stdio", MFD_CLOEXEC));
    bool has_succeeded = pwrite(files[STDIN_FILENO], input, strlen(input), 0) >= 0 && files[STDERR_FILENO] >= 0 &&
                         run_on_files(command->list, files) == 0;
    char complaint[sizeof error->message - 64];
    read_back(files[STDOUT_FILENO], output, capacity);
    read_back(files[STDERR_FILENO], complaint, sizeof complaint);
    for (char *line_end; (line_end = strchr(complaint, '\n')) != NULL;)
        *line_end = ' ';
    if (!has_succeeded)
        ob_error_set(error, OB_UNREACHABLE, "%s failed: %s", command->list[0], complaint);
    for (size_t i = 0; i < OB_COUNT(files); i++)
        close(files[i]);
    ob_words_free(command);
    return has_succeeded ? OB_OK : OB_UNREACHABLE;
}
