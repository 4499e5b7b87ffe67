/* The totals for each device, and what the program is told of them. */
#include "server/quota/books.h"

#include "base/clock.h"
#include "server/core/gauge.h"

#define SURVEY_INTERVAL (250 * OB_MILLISECOND)

pthread_mutex_t ob_books_lock = PTHREAD_MUTEX_INITIALIZER;
ob_driver_functions ob_unmetered;

static ob_device_holding holdings[OB_MAX_GPUS];
static uint64_t measured_overheads[OB_MAX_GPUS];
static int64_t surveyed_at;

static void note_use(CUdevice device)
{
    char *name = ob_own_account->device_names[device];
    uint64_t held = holdings[device].asked + holdings[device].overhead;
    ob_own_account->device_memory[device] = held;
    if (held == 0)
        ob_own_account->devices &= ~(UINT64_C(1) << device);
    else if (name[0] != '\0' || ob_device_name(device, name))
        ob_own_account->devices |= UINT64_C(1) << device;
}

void ob_books_add(CUdevice device, uint64_t bytes)
{
    if (device == OB_HOST) {
        ob_own_account->host_memory += bytes;
        return;
    }
    ob_own_account->memory += bytes;
    holdings[device].asked += bytes;
    note_use(device);
}

void ob_books_subtract(CUdevice device, uint64_t bytes)
{
    ob_books_add(device, -bytes);
}

/* The estimate stays a floor, because it includes what the driver has promised and will take later. */
static void settle_overhead(CUdevice device, bool measures)
{
    uint64_t estimate = 0, used;
    for (const ob_place *each = ob_places; each != NULL; each = each->next)
        estimate += each->device == device ? each->estimate : 0;
    if (estimate == 0)
        measured_overheads[device] = 0;
    else if (measures && ob_gauge_own_memory(ob_own_account->device_names[device], &used))
        measured_overheads[device] = used - ob_min(used, holdings[device].asked);
    uint64_t overhead = ob_max(estimate, measured_overheads[device]);
    ob_own_account->memory += overhead - holdings[device].overhead;
    holdings[device].overhead = overhead;
}

static void survey(bool trim, bool measures)
{
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    ob_pools_survey(trim);
    ob_graphs_survey(trim);
    ob_place_estimate_current();
    ob_driver_restore_mode(mode);
    uint64_t devices = ob_own_account->devices;
    for (const ob_place *each = ob_places; each != NULL; each = each->next)
        devices |= UINT64_C(1) << each->device;
    for (; devices != 0; devices &= devices - 1) {
        CUdevice device = __builtin_ctzll(devices);
        settle_overhead(device, measures && ob_own_account->device_names[device][0] != '\0');
        note_use(device);
    }
    surveyed_at = ob_now();
}

void ob_books_survey(bool after_change)
{
    if (after_change || (ob_accounting_limit() != 0 && ob_now() - surveyed_at > SURVEY_INTERVAL))
        survey(false, ob_accounting_limit() != 0);
}

static uint64_t lack(CUdevice device, uint64_t bytes)
{
    return device == OB_HOST ? ob_accounting_host_lack(bytes) : ob_accounting_lack(bytes);
}

static bool refuse(CUdevice device, uint64_t lacking)
{
    ob_last_attempt = (ob_attempt){device == OB_HOST ? OB_RESOURCE_KEY_HOST : OB_RESOURCE_KEY_MEMORY, device, lacking};
    return false;
}

bool ob_books_take(CUdevice device, uint64_t bytes)
{
    bool (*charge)(uint64_t) = device == OB_HOST ? ob_accounting_charge_host : ob_accounting_charge;
    if (ob_is_drawing) {
        ob_books_add(device, bytes);
        return true;
    }
    ob_books_survey(false);
    if (!charge(bytes)) {
        survey(true, true);
        if (!charge(bytes))
            return refuse(device, lack(device, bytes));
    }
    if (bytes > 0 || device == OB_HOST)
        ob_last_attempt = (ob_attempt){OB_RESOURCE_GPU, device, bytes};
    if (device != OB_HOST) {
        holdings[device].asked += bytes;
        note_use(device);
    }
    return true;
}

bool ob_books_is_within(CUdevice device, uint64_t tolerated)
{
    uint64_t lacking = lack(device, 0);
    return lacking <= tolerated || refuse(device, lacking - tolerated);
}

bool ob_books_has_room(uint64_t bytes)
{
    if (ob_accounting_lack(bytes) > 0)
        survey(true, true);
    uint64_t lacking = ob_accounting_lack(bytes);
    return lacking == 0 || refuse(OB_CURRENT_DEVICE, lacking);
}

void ob_quota_survey(bool closely)
{
    OB_BOOKS_LOCKED();
    if (ob_places != NULL)
        survey(false, closely || ob_accounting_limit() != 0);
}

ob_device_holding ob_quota_holding(CUdevice device)
{
    OB_BOOKS_LOCKED();
    return holdings[device];
}

size_t ob_quota_capacity(CUdevice device)
{
    size_t total = 0;
    ob_unmetered.cuDeviceTotalMem_v2(&total, device);
    return total;
}

static CUresult get_total(size_t *total, CUdevice device)
{
    CUresult result = ob_unmetered.cuDeviceTotalMem_v2(total, device);
    uint64_t limit = ob_accounting_limit();
    if (result == CUDA_SUCCESS && limit != 0)
        *total = ob_min(*total, limit);
    return result;
}

static CUresult get_info(size_t *available, size_t *total)
{
    CUresult result = ob_unmetered.cuMemGetInfo_v2(available, total);
    uint64_t limit = ob_accounting_limit();
    CUdevice device;
    if (result == CUDA_SUCCESS && available != NULL && ob_unmetered.cuCtxGetDevice(&device) == CUDA_SUCCESS &&
        ob_books_has_device(device))
        *available += ob_headroom_held(device);
    if (result != CUDA_SUCCESS || limit == 0)
        return result;
    OB_BOOKS_LOCKED();
    ob_pools_survey(false);
    ob_books_survey(false);
    if (available != NULL)
        *available = ob_min(*available, limit - ob_min(limit, ob_accounting_allocated()));
    if (total != NULL)
        *total = ob_min(*total, limit);
    return CUDA_SUCCESS;
}

void ob_quota_install(void)
{
    ob_unmetered = ob_driver;
    ob_driver.cuDeviceTotalMem_v2 = get_total;
    ob_driver.cuMemGetInfo_v2 = get_info;
    ob_quota_install_contexts();
    ob_quota_install_blocks();
    ob_quota_install_pools();
    ob_quota_install_graphs();
    ob_quota_install_mappings();
    ob_quota_install_retries();
}
