#include "server/ledger.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CHARGE_ATTEMPTS = 100 };

static ob_ledger *own_ledger;
ob_account *ob_own_account;

static ob_ledger *map(int fd)
{
    void *mapped = mmap(NULL, sizeof(ob_ledger), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return mapped != MAP_FAILED ? mapped : NULL;
}

/* Sealed, so that no worker can shrink it under the supervisor. */
ob_ledger *ob_ledger_create(int *fd)
{
    if ((*fd = memfd_create("outboard-ledger", MFD_CLOEXEC | MFD_ALLOW_SEALING)) < 0)
        return NULL;
    bool is_sized = ftruncate(*fd, sizeof(ob_ledger)) == 0 &&
                    fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
    ob_ledger *ledger = is_sized ? map(*fd) : NULL;
    if (ledger == NULL)
        close(*fd);
    return ledger;
}

void ob_ledger_destroy(ob_ledger *ledger, int fd)
{
    munmap(ledger, sizeof *ledger);
    close(fd);
}

uint64_t ob_ledger_total(const ob_ledger *ledger)
{
    uint64_t total = 0;
    for (size_t i = ob_min(ledger->account_count, OB_MAX_SESSIONS); i-- > 0;)
        total += ledger->accounts[i].memory;
    return total;
}

bool ob_ledger_join(int fd, unsigned index)
{
    own_ledger = map(fd);
    close(fd);
    if (own_ledger != NULL)
        ob_own_account = &own_ledger->accounts[index];
    return own_ledger != NULL;
}

const ob_ledger *ob_ledger_own(void)
{
    return own_ledger;
}

uint64_t ob_ledger_limit(void)
{
    return own_ledger->memory_limit;
}

uint64_t ob_ledger_used(void)
{
    return ob_ledger_total(own_ledger);
}

/* Each worker adds first and looks second, so two can both back off but never both pass. There is no lock for a dying
 * worker to keep. */
bool ob_ledger_charge(uint64_t bytes)
{
    uint64_t limit = ob_ledger_limit();
    for (int i = 0; i < CHARGE_ATTEMPTS && (limit == 0 || (bytes <= limit && ob_ledger_used() <= limit - bytes)); i++) {
        ob_own_account->memory += bytes;
        if (limit == 0 || ob_ledger_used() <= limit)
            return true;
        ob_own_account->memory -= bytes;
        sched_yield();
    }
    return bytes == 0;
}
