/* Launching graphs. */
#include "client/memo.h"
#include "client/stream.h"
#include "generated/client_calls.h"

CUresult ob_cuGraphLaunch(ob_thread *thread, CUgraphExec hGraph, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    uint64_t launched = ob_hash(OB_OP_cuGraphLaunch, &hGraph, sizeof(CUgraphExec));
    result =
        ob_submit_cuGraphLaunch(thread, ob_stream_how(stream, ob_memo_is_proven(launched)), hGraph, stream->handle);
    if (result == CUDA_SUCCESS)
        ob_memo_prove(launched);
    return ob_stream_note_work(stream, 0, result);
}
