// All that a record passes through, as one unit, so that the compiler can inline it into a few functions with the
// failures out of line. That takes a third off a small record's time. BoringSSL's own files are as they came.
#include <openssl/err.h>
#include <stdlib.h>

#include "crypto/fipsmodule/cipher/internal.h"
#include "ssl/internal.h"

#define WHOLE __attribute__((flatten, hot))

extern "C" {
__attribute__((cold, noinline)) decltype(ERR_put_error) ERR_put_error;
WHOLE decltype(SSL_write) SSL_write;
WHOLE decltype(SSL_read) SSL_read;
}

namespace bssl
{
WHOLE decltype(tls_write_app_data) tls_write_app_data;
WHOLE decltype(tls_open_app_data) tls_open_app_data;
WHOLE decltype(tls_get_message) tls_get_message;
} // namespace bssl

static WHOLE std::remove_pointer_t<decltype(evp_aead_st::sealv)> aead_aes_gcm_tls13_sealv;
static WHOLE std::remove_pointer_t<decltype(evp_aead_st::openv_detached)> aead_aes_gcm_openv_detached;

// Each read and write clears the queue of errors, which would call `free` on 17 null pointers.
#define free(pointer) (__builtin_expect((pointer) != nullptr, 0) ? free(pointer) : void())
#include "crypto/err/err.cc"
#undef free

#include "crypto/bio/bio.cc"
#include "crypto/bytestring/cbs.cc"
#include "crypto/fipsmodule/bcm.cc"
#include "crypto/mem.cc"
#include "crypto/thread_pthread.cc"
#include "ssl/s3_both.cc"
#include "ssl/s3_pkt.cc"
#include "ssl/ssl_aead_ctx.cc"
#include "ssl/ssl_buffer.cc"
#include "ssl/ssl_lib.cc"
#include "ssl/ssl_versions.cc"
#include "ssl/tls_record.cc"

// mem.cc would use the allocator that a program has made for its own BoringSSL.
asm(".hidden OPENSSL_memory_alloc, OPENSSL_memory_free, OPENSSL_memory_get_size");

// Each thread takes this lock of thread_pthread.cc at its first record and at its exit, so a fork may copy it while it
// is held. What it guards is only ever set to one value.
__attribute__((constructor)) static void free_lock_after_fork()
{
    pthread_atfork(nullptr, nullptr, [] { pthread_mutex_init(&g_destructors_lock, nullptr); });
}
