#include "link/crypto.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>
#include <pthread.h>

static pthread_mutex_t fork_guard = PTHREAD_MUTEX_INITIALIZER;

static void hold_fork_guard(void)
{
    pthread_mutex_lock(&fork_guard);
}

void ob_crypto_leave(void)
{
    pthread_mutex_unlock(&fork_guard);
}

/* Before any other handler of ours, so that `fork` takes this lock last: callers connect while holding their own. */
__attribute__((constructor(101))) static void register_fork_guard(void)
{
    pthread_atfork(hold_fork_guard, ob_crypto_leave, ob_crypto_leave);
}

void ob_crypto_enter(void)
{
    hold_fork_guard();
    /* Links are used from destructors that run after exit handlers, and the host's openssl.cnf describes another
     * OpenSSL than ours. A failure here shows in the first real call. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT | OPENSSL_INIT_NO_LOAD_CONFIG, NULL);
}

bool ob_secret_derive(const ob_secret *key, const void *input, size_t size, ob_secret *derived)
{
    ob_crypto_enter();
    bool done = HMAC(EVP_sha256(), key->bytes, sizeof key->bytes, input, size, derived->bytes, NULL) != NULL;
    ob_crypto_leave();
    return done;
}

bool ob_secret_equal(const ob_secret *a, const ob_secret *b)
{
    return CRYPTO_memcmp(a->bytes, b->bytes, sizeof a->bytes) == 0;
}
