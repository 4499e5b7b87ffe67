#include "link/tls.h"

#include <errno.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* RFC 8446 section 5.5 allows AES-GCM 2^24.5 records under one key, and OpenSSL leaves the counting to us. */
#define DEFAULT_KEY_LIFETIME (UINT64_C(1) << 23)

static const unsigned char identity[] = "outboard";

struct ob_tls {
    pthread_mutex_t lock; /* guards everything here: an SSL object serves one thread at a time */
    SSL *ssl;
    ob_secret secret;
    ob_tls_buffer *incoming, *outgoing;
    bool unsealing; /* `outgoing` belongs to another thread */
    bool ran_dry;
    uint64_t key_lifetime, key_age;
};

/* Made once and never freed. Guarded by `ob_crypto_enter`. */
static SSL_CTX *context;
static BIO_METHOD *buffer_method;

static int read_incoming(BIO *bio, char *to, size_t size, size_t *taken)
{
    ob_tls *tls = BIO_get_data(bio);
    ob_tls_buffer *from = tls->incoming;
    *taken = ob_min(size, from->end - from->start);
    if (*taken == 0) {
        tls->ran_dry = true;
        BIO_set_retry_read(bio);
        return 0;
    }
    BIO_clear_retry_flags(bio);
    memcpy(to, from->bytes + from->start, *taken);
    from->start += *taken;
    return 1;
}

static int write_outgoing(BIO *bio, const char *from, size_t size, size_t *written)
{
    ob_tls *tls = BIO_get_data(bio);
    ob_tls_buffer *to = tls->outgoing;
    /* Unsealing writes only the alert for a bad record, and the link ends without it. */
    if (tls->unsealing || size > to->capacity - to->end)
        return 0;
    memcpy(to->bytes + to->end, from, size);
    to->end += size;
    *written = size;
    return 1;
}

static long control_buffers(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static SSL_SESSION *session_from_secret(SSL *ssl)
{
    static const unsigned char aes_128_gcm_sha256[] = {0x13, 0x01};
    const ob_tls *tls = SSL_get_app_data(ssl);
    SSL_SESSION *session = SSL_SESSION_new();
    if (session != NULL && SSL_SESSION_set1_master_key(session, tls->secret.bytes, sizeof tls->secret.bytes) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_secret(SSL *ssl, const EVP_MD *digest, const unsigned char **name, size_t *size, SSL_SESSION **session)
{
    (void)digest;
    *name = identity;
    *size = sizeof identity - 1;
    *session = session_from_secret(ssl);
    return *session != NULL;
}

static int find_secret(SSL *ssl, const unsigned char *name, size_t size, SSL_SESSION **session)
{
    (void)name, (void)size;
    *session = session_from_secret(ssl);
    return *session != NULL;
}

static SSL_CTX *make_context(void)
{
    SSL_CTX *made = SSL_CTX_new(TLS_method());
    if (made == NULL || !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") || !SSL_CTX_set1_groups_list(made, "X25519")) {
        SSL_CTX_free(made);
        return NULL;
    }
    SSL_CTX_set_psk_use_session_callback(made, offer_secret);
    SSL_CTX_set_psk_find_session_callback(made, find_secret);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_clear_options(made, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    return made;
}

static BIO_METHOD *make_buffer_method(void)
{
    BIO_METHOD *made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "outboard buffers");
    if (made != NULL) {
        BIO_meth_set_read_ex(made, read_incoming);
        BIO_meth_set_write_ex(made, write_outgoing);
        BIO_meth_set_ctrl(made, control_buffers);
    }
    return made;
}

static SSL *make_ssl(ob_tls *tls)
{
    if (context == NULL)
        context = make_context();
    if (buffer_method == NULL)
        buffer_method = make_buffer_method();
    if (context == NULL || buffer_method == NULL)
        return NULL;
    SSL *ssl = SSL_new(context);
    BIO *bio = BIO_new(buffer_method);
    if (ssl == NULL || bio == NULL || !SSL_set_app_data(ssl, tls)) {
        BIO_free(bio);
        SSL_free(ssl);
        return NULL;
    }
    BIO_set_data(bio, tls);
    SSL_set_bio(ssl, bio, bio);
    return ssl;
}

ob_tls *ob_tls_new(bool is_client, const ob_secret *secret, ob_tls_buffer *incoming, ob_tls_buffer *outgoing)
{
    ob_tls *tls = ob_crypto_prepare() ? malloc(sizeof *tls) : NULL;
    if (tls == NULL)
        return NULL;
    *tls = (ob_tls){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                    .secret = *secret,
                    .incoming = incoming,
                    .outgoing = outgoing,
                    .key_lifetime = DEFAULT_KEY_LIFETIME};
    ob_crypto_enter();
    tls->ssl = make_ssl(tls);
    ob_crypto_leave();
    if (tls->ssl == NULL) {
        ob_tls_free(tls);
        return NULL;
    }
    if (is_client) {
        SSL_set_connect_state(tls->ssl);
        SSL_set_verify(tls->ssl, SSL_VERIFY_PEER, NULL); /* trusting nobody: no certificate stands in for the key */
    } else {
        SSL_set_accept_state(tls->ssl);
    }
    return tls;
}

void ob_tls_free(ob_tls *tls)
{
    if (tls == NULL)
        return;
    ob_crypto_enter();
    SSL_free(tls->ssl);
    ob_crypto_leave();
    explicit_bzero(&tls->secret, sizeof tls->secret);
    free(tls);
}

ob_status ob_tls_handshake(ob_tls *tls)
{
    if (!ob_crypto_prepare())
        return OB_NO_MEMORY;
    ob_crypto_enter();
    tls->ran_dry = false;
    bool done = SSL_do_handshake(tls->ssl) == 1;
    ob_crypto_leave();
    if (done)
        return SSL_session_reused(tls->ssl) ? OB_OK : OB_DENIED;
    return tls->ran_dry && SSL_want_read(tls->ssl) ? OB_AGAIN : OB_DENIED;
}

bool ob_tls_seal(ob_tls *tls, const void *plain, size_t size)
{
    if (ob_unlikely(!ob_crypto_prepare_thread()))
        return false;
    pthread_mutex_lock(&tls->lock);
    bool sealed = true;
    if (ob_unlikely(++tls->key_age > tls->key_lifetime)) {
        tls->key_age = 1;
        sealed = SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED) == 1;
    }
    size_t written;
    sealed = sealed && SSL_write_ex(tls->ssl, plain, size, &written) == 1;
    pthread_mutex_unlock(&tls->lock);
    return sealed;
}

ob_status ob_tls_unseal(ob_tls *tls, void *plain, size_t *size)
{
    if (ob_unlikely(!ob_crypto_prepare_thread()))
        return OB_NO_MEMORY;
    pthread_mutex_lock(&tls->lock);
    tls->unsealing = true;
    tls->ran_dry = false;
    ob_status status = OB_OK;
    errno = 0;
    if (SSL_read_ex(tls->ssl, plain, OB_TLS_RECORD, size) != 1)
        status = tls->ran_dry ? OB_AGAIN : errno == ENOMEM ? OB_NO_MEMORY : OB_INVALID;
    tls->unsealing = false;
    pthread_mutex_unlock(&tls->lock);
    return status;
}

bool ob_tls_rehearse(void)
{
    static const ob_secret secret;
    uint8_t bytes[2][OB_TLS_SEALED_RECORD];
    ob_tls_buffer up = {.bytes = bytes[0], .capacity = sizeof *bytes};
    ob_tls_buffer down = {.bytes = bytes[1], .capacity = sizeof *bytes};
    ob_tls *client = ob_tls_new(true, &secret, &down, &up), *server = ob_tls_new(false, &secret, &up, &down);
    bool succeeds = client != NULL && server != NULL && ob_tls_handshake(client) == OB_AGAIN &&
                    ob_tls_handshake(server) == OB_AGAIN && ob_tls_handshake(client) == OB_OK &&
                    ob_tls_handshake(server) == OB_OK;
    ob_tls_free(client);
    ob_tls_free(server);
    return succeeds;
}

void ob_tls_set_key_lifetime(ob_tls *tls, uint64_t records)
{
    tls->key_lifetime = records;
}
