#include "server/core/environment.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A setting or a list of them. None is ever freed, since a reader may be partway through it. */
typedef struct block {
    struct block *older;
    char *bytes[];
} block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block *newest;

static void *allocate(size_t size)
{
    block *made = calloc(1, sizeof *made + size);
    if (made == NULL)
        return NULL;
    made->older = newest;
    newest = made;
    return made->bytes;
}

/* One store makes the change, so a reader sees all of it or nothing. */
static bool publish(char *setting, size_t name_length)
{
    size_t index = 0;
    while (environ[index] != NULL && strncmp(environ[index], setting, name_length + 1) != 0)
        index++;
    if (environ[index] != NULL) {
        __atomic_store_n(&environ[index], setting, __ATOMIC_RELEASE);
        return true;
    }
    char **longer = allocate((index + 2) * sizeof *longer);
    if (longer == NULL)
        return false;
    memcpy(longer, environ, index * sizeof *longer);
    longer[index] = setting;
    __atomic_store_n(&environ, longer, __ATOMIC_RELEASE);
    return true;
}

bool ob_environment_set(const char *name, const char *value)
{
    pthread_mutex_lock(&lock);
    char *setting = allocate(strlen(name) + sizeof "=" + strlen(value));
    if (setting != NULL)
        stpcpy(stpcpy(stpcpy(setting, name), "="), value);
    bool is_set = setting != NULL && publish(setting, strlen(name));
    pthread_mutex_unlock(&lock);
    return is_set;
}
