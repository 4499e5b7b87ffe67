#include "link/core/crypto.h"

#define OPENSSL_SUPPRESS_DEPRECATED /* for SHA256_Init, the only form of the hash that cannot fail */
#include <limits.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

static pthread_mutex_t fork_guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t is_prepared;
static bool has_key;

void ob_crypto_enter(void)
{
    pthread_mutex_lock(&fork_guard);
}

void ob_crypto_leave(void)
{
    pthread_mutex_unlock(&fork_guard);
}

/* OpenSSL would do this itself, by a key that is made later than ours, but outside the guard. */
static void forget_thread(void *unused)
{
    (void)unused;
    ob_crypto_enter();
    OPENSSL_thread_stop();
    ob_crypto_leave();
}

/* Before any other handler of ours, so that `fork` takes this lock last: callers connect while holding their own. */
__attribute__((constructor(101))) static void register_fork_guard(void)
{
    pthread_atfork(ob_crypto_enter, ob_crypto_leave, ob_crypto_leave);
    has_key = pthread_key_create(&is_prepared, forget_thread) == 0;
}

/* OpenSSL builds its tables at their first use, and may crash, or fail for good, if memory runs out meanwhile. */
static bool has_room(void)
{
    enum { ROOM = 2 << 20 };
    void *trial = mmap(NULL, ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return trial != MAP_FAILED && munmap(trial, ROOM) == 0;
}

bool ob_crypto_prepare(void)
{
    /* Links are used from destructors that run after exit handlers. The machine's openssl.cnf describes another OpenSSL
     * than ours, and names providers to load. The rest is time saved. */
    const uint64_t options = OPENSSL_INIT_NO_ATEXIT | OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_LOAD_SSL_STRINGS |
                             OPENSSL_INIT_NO_LOAD_CRYPTO_STRINGS | OPENSSL_INIT_NO_ADD_ALL_CIPHERS |
                             OPENSSL_INIT_NO_ADD_ALL_DIGESTS;
    if (!has_key || !has_room() || pthread_setspecific(is_prepared, &is_prepared) != 0)
        return false;
    ob_crypto_enter();
    bool is_started = OPENSSL_init_ssl(options, NULL);
    ERR_clear_error(); /* makes the thread's state, under a global lock */
    ob_crypto_leave();
    return is_started;
}

bool ob_crypto_prepare_thread(void)
{
    return (has_key && pthread_getspecific(is_prepared) != NULL) || ob_crypto_prepare();
}

void ob_sha256(const void *bytes, size_t size, uint8_t digest[32])
{
    SHA256_CTX hash;
    SHA256_Init(&hash);
    SHA256_Update(&hash, bytes, size);
    SHA256_Final(digest, &hash);
}

bool ob_aes_256_ctr(const uint8_t key[32], const void *from, void *to, size_t size)
{
    static const uint8_t counter[16];
    if (!ob_crypto_prepare())
        return false;
    ob_crypto_enter();
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    bool is_ready = cipher != NULL && EVP_EncryptInit_ex(cipher, EVP_aes_256_ctr(), NULL, key, counter);
    ob_crypto_leave();
    bool done = is_ready && size <= INT_MAX && EVP_EncryptUpdate(cipher, to, &(int){0}, from, (int)size);
    EVP_CIPHER_CTX_free(cipher);
    return done;
}

/* Without `to`, the bytes are only authenticated. */
static bool run_gcm(bool encrypts, const ob_secret *key, uint64_t number, const void *from, void *to, size_t size,
                    ob_gcm_tag *tag)
{
    uint8_t nonce[12] = {0};
    memcpy(nonce, &number, sizeof number);
    if (!ob_crypto_prepare_thread())
        return false;
    ob_crypto_enter();
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    bool is_ready = cipher != NULL && EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key->bytes, nonce, encrypts);
    ob_crypto_leave();
    bool done = is_ready && size <= INT_MAX && EVP_CipherUpdate(cipher, to, &(int){0}, from, (int)size) &&
                (encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_SET_TAG, sizeof tag->bytes, tag->bytes)) &&
                EVP_CipherFinal_ex(cipher, (uint8_t[1]){0}, &(int){0}) &&
                (!encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_GET_TAG, sizeof tag->bytes, tag->bytes));
    EVP_CIPHER_CTX_free(cipher);
    return done;
}

bool ob_gcm_encrypt(const ob_secret *key, uint64_t number, const void *from, void *to, size_t size, ob_gcm_tag *tag)
{
    return run_gcm(true, key, number, from, to, size, tag);
}

bool ob_gcm_decrypt(const ob_secret *key, uint64_t number, const void *from, void *to, size_t size, ob_gcm_tag tag)
{
    return run_gcm(false, key, number, from, to, size, &tag);
}

bool ob_fingerprint_make(const ob_secret *key, const void *bytes, size_t size, ob_fingerprint *made)
{
    return run_gcm(true, key, 0, bytes, NULL, size, made);
}

bool ob_secret_derive(const ob_secret *key, const void *input, size_t size, ob_secret *derived)
{
    if (!ob_crypto_prepare())
        return false;
    ob_crypto_enter();
    bool done = HMAC(EVP_sha256(), key->bytes, sizeof key->bytes, input, size, derived->bytes, NULL) != NULL;
    ob_crypto_leave();
    return done;
}

bool ob_secret_equal(const ob_secret *a, const ob_secret *b)
{
    return CRYPTO_memcmp(a->bytes, b->bytes, sizeof a->bytes) == 0;
}
