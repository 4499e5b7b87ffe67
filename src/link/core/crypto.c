#include "link/core/crypto.h"

#include <limits.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/mem.h>
#include <openssl/sha2.h>
#include <pthread.h>

static pthread_mutex_t fork_guard = PTHREAD_MUTEX_INITIALIZER;

void ob_crypto_enter(void)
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
    pthread_atfork(ob_crypto_enter, ob_crypto_leave, ob_crypto_leave);
}

void ob_sha256(const void *bytes, size_t size, uint8_t digest[32])
{
    SHA256(bytes, size, digest);
}

bool ob_aes_256_ctr(const uint8_t key[32], const void *from, void *to, size_t size)
{
    static const uint8_t counter[16];
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    bool done = cipher != NULL && size <= INT_MAX &&
                EVP_EncryptInit_ex(cipher, EVP_aes_256_ctr(), NULL, key, counter) &&
                EVP_EncryptUpdate(cipher, to, &(int){0}, from, (int)size);
    EVP_CIPHER_CTX_free(cipher);
    return done;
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
