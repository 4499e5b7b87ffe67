#include "link/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

#include "base/quick_lock.h"

/* RFC 8446 section 5.5 allows AES-GCM 2^24.5 records under one key, and BoringSSL leaves the counting to us. */
#define DEFAULT_KEY_LIFETIME (UINT64_C(1) << 23)

static const uint8_t identity[] = "outboard";

struct ob_tls {
    ob_quick_lock lock; /* guards everything here: an SSL object serves one thread at a time */
    SSL *ssl;
    ob_tls_buffer *incoming, *outgoing;
    bool unsealing; /* `outgoing` belongs to another thread */
    bool ran_dry;
    uint64_t key_lifetime, key_age;
};

/* Made once and never freed. Guarded by `ob_crypto_enter`. */
static SSL_CTX *context;
static BIO_METHOD *buffer_method;

static int read_incoming(BIO *bio, char *to, int size)
{
    ob_tls *tls = BIO_get_data(bio);
    ob_tls_buffer *from = tls->incoming;
    size_t taken = ob_min((size_t)size, from->end - from->start);
    if (taken == 0) {
        tls->ran_dry = true;
        return -1;
    }
    memcpy(to, from->bytes + from->start, taken);
    from->start += taken;
    return (int)taken;
}

static int write_outgoing(BIO *bio, const char *from, int size)
{
    ob_tls *tls = BIO_get_data(bio);
    ob_tls_buffer *to = tls->outgoing;
    /* Unsealing writes only the alert for a bad record, and the link ends without it. */
    if (tls->unsealing || (size_t)size > to->capacity - to->end)
        return -1;
    memcpy(to->bytes + to->end, from, (size_t)size);
    to->end += (size_t)size;
    return size;
}

static long control_buffers(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static SSL_CTX *make_context(void)
{
    SSL_CTX *made = SSL_CTX_new(TLS_with_buffers_method());
    if (made == NULL || !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set1_tls13_ciphers(made, &(uint16_t){SSL_CIPHER_AES_128_GCM_SHA256}, NULL, 1) ||
        !SSL_CTX_set1_group_ids(made, &(uint16_t){SSL_GROUP_X25519}, 1)) {
        SSL_CTX_free(made);
        return NULL;
    }
    SSL_CTX_set_options(made, SSL_OP_NO_TICKET);
    return made;
}

static BIO_METHOD *make_buffer_method(void)
{
    BIO_METHOD *made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "outboard buffers");
    if (made != NULL) {
        BIO_meth_set_read(made, read_incoming);
        BIO_meth_set_write(made, write_outgoing);
        BIO_meth_set_ctrl(made, control_buffers);
    }
    return made;
}

/* With this as its only credential and no verify mode, each end accepts no handshake but one with that key. */
static bool require_secret(SSL *ssl, const ob_secret *secret)
{
    SSL_CREDENTIAL *key = SSL_CREDENTIAL_new_pre_shared_key(secret->bytes, sizeof secret->bytes, identity,
                                                            sizeof identity - 1, EVP_sha256(), NULL, 0);
    bool is_added = key != NULL && SSL_add1_credential(ssl, key);
    SSL_CREDENTIAL_free(key);
    return is_added;
}

/* BoringSSL's random generator frees its state twice if it is the first to need the thread's table and there is no
 * memory for that. The error queue makes the same table safely. */
static bool make_thread_table(void)
{
    ERR_put_error(ERR_LIB_USER, 0, ERR_R_MALLOC_FAILURE, NULL, 0);
    return ERR_get_error() != 0;
}

static SSL *make_ssl(ob_tls *tls, const ob_secret *secret)
{
    if (!make_thread_table())
        return NULL;
    if (context == NULL)
        context = make_context();
    if (buffer_method == NULL)
        buffer_method = make_buffer_method();
    if (context == NULL || buffer_method == NULL)
        return NULL;
    SSL *ssl = SSL_new(context);
    BIO *bio = BIO_new(buffer_method);
    if (ssl == NULL || bio == NULL || !require_secret(ssl, secret)) {
        BIO_free(bio);
        SSL_free(ssl);
        return NULL;
    }
    BIO_set_data(bio, tls);
    BIO_set_init(bio, 1);
    SSL_set_bio(ssl, bio, bio);
    return ssl;
}

ob_tls *ob_tls_new(bool is_client, const ob_secret *secret, ob_tls_buffer *incoming, ob_tls_buffer *outgoing)
{
    ob_tls *tls = malloc(sizeof *tls);
    if (tls == NULL)
        return NULL;
    *tls = (ob_tls){.incoming = incoming, .outgoing = outgoing, .key_lifetime = DEFAULT_KEY_LIFETIME};
    ob_crypto_enter();
    tls->ssl = make_ssl(tls, secret);
    ob_crypto_leave();
    if (tls->ssl == NULL) {
        ob_tls_free(tls);
        return NULL;
    }
    if (is_client)
        SSL_set_connect_state(tls->ssl);
    else
        SSL_set_accept_state(tls->ssl);
    return tls;
}

void ob_tls_free(ob_tls *tls)
{
    if (tls == NULL)
        return;
    ob_crypto_enter();
    SSL_free(tls->ssl);
    ob_crypto_leave();
    free(tls);
}

ob_status ob_tls_handshake(ob_tls *tls)
{
    ob_crypto_enter();
    tls->ran_dry = false;
    bool done = SSL_do_handshake(tls->ssl) == 1;
    ob_crypto_leave();
    return done ? OB_OK : tls->ran_dry ? OB_AGAIN : OB_DENIED;
}

bool ob_tls_seal(ob_tls *tls, const void *plain, size_t size)
{
    ob_quick_lock_take(&tls->lock);
    bool sealed = true;
    if (ob_unlikely(++tls->key_age > tls->key_lifetime)) {
        tls->key_age = 1;
        sealed = SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED) == 1;
    }
    sealed = sealed && SSL_write(tls->ssl, plain, (int)size) == (int)size;
    ob_quick_lock_release(&tls->lock);
    return sealed;
}

ob_status ob_tls_unseal(ob_tls *tls, void *plain, size_t *size)
{
    ob_quick_lock_take(&tls->lock);
    tls->unsealing = true;
    tls->ran_dry = false;
    int got = SSL_read(tls->ssl, plain, OB_TLS_RECORD);
    ob_status status = got > 0 ? OB_OK : tls->ran_dry ? OB_AGAIN : OB_INVALID;
    if (got > 0)
        *size = (size_t)got;
    tls->unsealing = false;
    ob_quick_lock_release(&tls->lock);
    return status;
}

void ob_tls_set_key_lifetime(ob_tls *tls, uint64_t records)
{
    tls->key_lifetime = records;
}
