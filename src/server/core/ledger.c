#include "server/core/ledger.h"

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

typedef uint64_t (*account_figure)(const ob_account *account);

static uint64_t add_up(const ob_ledger *ledger, account_figure figure)
{
    uint64_t total = 0;
    for (size_t i = ob_min(ledger->account_count, OB_MAX_SESSIONS); i-- > 0;)
        total += figure(&ledger->accounts[i]);
    return total;
}

uint64_t ob_ledger_total(const ob_ledger *ledger)
{
    return add_up(ledger, ob_account_counted_memory);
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

uint64_t ob_ledger_host_limit(void)
{
    return own_ledger->host_limit;
}

static uint64_t lack(account_figure figure, uint64_t limit, uint64_t bytes)
{
    if (limit == 0)
        return 0;
    uint64_t used = add_up(own_ledger, figure), wanted = used + ob_min(bytes, UINT64_MAX - used);
    return wanted - ob_min(wanted, limit);
}

/* Each worker adds first and looks second, so two can both back off but never both pass. There is no lock for a dying
 * worker to keep. */
static bool charge(_Atomic uint64_t *own, account_figure figure, uint64_t limit, uint64_t bytes)
{
    for (int i = 0; i < CHARGE_ATTEMPTS && lack(figure, limit, bytes) == 0; i++) {
        *own += bytes;
        if (lack(figure, limit, 0) == 0)
            return true;
        *own -= bytes;
        sched_yield();
    }
    return bytes == 0;
}

bool ob_ledger_charge(uint64_t bytes)
{
    return charge(&ob_own_account->memory, ob_account_counted_memory, ob_ledger_limit(), bytes);
}

bool ob_ledger_charge_host(uint64_t bytes)
{
    return charge(&ob_own_account->host_memory, ob_account_host_memory, ob_ledger_host_limit(), bytes);
}

uint64_t ob_ledger_lack(uint64_t bytes)
{
    return lack(ob_account_counted_memory, ob_ledger_limit(), bytes);
}

uint64_t ob_ledger_host_lack(uint64_t bytes)
{
    return lack(ob_account_host_memory, ob_ledger_host_limit(), bytes);
}

/* A session that is over the limit all alone, as when that was lowered, would otherwise never come back. */
uint64_t ob_ledger_take_back(void)
{
    if (!atomic_exchange(&ob_own_account->is_set_aside, false))
        return 0;
    uint64_t lacking = lack(ob_account_counted_memory, ob_ledger_limit(), 0);
    lacking = ob_min(lacking, ob_ledger_used() - ob_own_account->memory);
    ob_own_account->is_set_aside = lacking > 0;
    return lacking;
}
