#include "client/session/operations.h"

#include "base/log.h"
#include "protocol/release.h"

void ob_operations_compare(ob_operations *operations, const ob_signature_list *servers, const uint64_t *signatures)
{
    *operations = (ob_operations){.server_release = servers->release};
    for (size_t op = 0; servers->count > 0 && op < OB_OP_COUNT; op++)
        operations->differs[op] = op >= servers->count || signatures[op] != ob_signatures[op];
}

CUresult ob_operations_refuse(ob_operations *operations, ob_op op, ob_op function, const char *server)
{
    uint32_t own = ob_release_own(), other = operations->server_release;
    if (!operations->was_named[function])
        ob_log("%s is not supported between Outboard %s here and %s at %s, which disagree on the operation %s; %s",
               ob_ops[function].name, ob_release_format(own).text, ob_release_format(other).text, server,
               ob_ops[op].name, ob_release_advice(own, other));
    operations->was_named[function] = true;
    return CUDA_ERROR_NOT_SUPPORTED;
}
