#include "server/core/accounting.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CHARGE_ATTEMPTS = 100 };

static ob_accounting *own_accounting;
ob_account *ob_own_account;

ob_accounting *ob_accounting_map(int fd)
{
    void *mapped = mmap(NULL, sizeof(ob_accounting), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return mapped != MAP_FAILED ? mapped : NULL;
}

/* Sealed, so that no worker can shrink it under the supervisor. */
ob_accounting *ob_accounting_create(int *fd)
{
    if ((*fd = memfd_create("outboard-accounting", MFD_CLOEXEC | MFD_ALLOW_SEALING)) < 0)
        return NULL;
    bool is_sized = ftruncate(*fd, sizeof(ob_accounting)) == 0 &&
                    fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
    ob_accounting *accounting = is_sized ? ob_accounting_map(*fd) : NULL;
    if (accounting == NULL)
        close(*fd);
    return accounting;
}

void ob_accounting_destroy(ob_accounting *accounting, int fd)
{
    munmap(accounting, sizeof *accounting);
    close(fd);
}

typedef uint64_t (*account_figure)(const ob_account *account);

static uint64_t add_up(const ob_accounting *accounting, account_figure figure)
{
    uint64_t total = 0;
    for (size_t i = ob_min(accounting->account_count, OB_MAX_SESSIONS); i-- > 0;)
        total += figure(&accounting->accounts[i]);
    return total;
}

uint64_t ob_accounting_total(const ob_accounting *accounting)
{
    return add_up(accounting, ob_account_counted_memory);
}

bool ob_accounting_join(int fd, unsigned index)
{
    own_accounting = ob_accounting_map(fd);
    close(fd);
    if (own_accounting != NULL)
        ob_own_account = &own_accounting->accounts[index];
    return own_accounting != NULL;
}

const ob_accounting *ob_accounting_own(void)
{
    return own_accounting;
}

uint64_t ob_accounting_limit(void)
{
    return own_accounting->memory_limit;
}

uint64_t ob_accounting_used(void)
{
    return ob_accounting_total(own_accounting);
}

static uint64_t allocated_by(const ob_account *account)
{
    uint64_t counted = ob_account_counted_memory(account);
    return counted - ob_min(counted, ob_account_headroom(account));
}

uint64_t ob_accounting_allocated(void)
{
    return add_up(own_accounting, allocated_by);
}

uint64_t ob_accounting_host_limit(void)
{
    return own_accounting->host_limit;
}

static uint64_t lack(account_figure figure, uint64_t limit, uint64_t bytes)
{
    if (limit == 0)
        return 0;
    uint64_t used = add_up(own_accounting, figure), wanted = used + ob_min(bytes, UINT64_MAX - used);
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

bool ob_accounting_charge(uint64_t bytes)
{
    return charge(&ob_own_account->memory, ob_account_counted_memory, ob_accounting_limit(), bytes);
}

bool ob_accounting_charge_host(uint64_t bytes)
{
    return charge(&ob_own_account->host_memory, ob_account_host_memory, ob_accounting_host_limit(), bytes);
}

uint64_t ob_accounting_lack(uint64_t bytes)
{
    return lack(ob_account_counted_memory, ob_accounting_limit(), bytes);
}

uint64_t ob_accounting_host_lack(uint64_t bytes)
{
    return lack(ob_account_host_memory, ob_accounting_host_limit(), bytes);
}

/* A session that is over the limit all alone, as when that was lowered, would otherwise never come back. */
uint64_t ob_accounting_take_back(void)
{
    if (!atomic_exchange(&ob_own_account->is_set_aside, false))
        return 0;
    uint64_t lacking = lack(ob_account_counted_memory, ob_accounting_limit(), 0);
    lacking = ob_min(lacking, ob_accounting_used() - ob_own_account->memory);
    ob_own_account->is_set_aside = lacking > 0;
    return lacking;
}
