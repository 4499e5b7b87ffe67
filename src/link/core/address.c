#include "link/core/address.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACES " \t\r\n"
#define DIGITS "0123456789"
#define NAME_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-_"

static const char *const prefixes[OB_SCHEME_COUNT] = {
    [OB_SCHEME_TCP] = "tcp://", [OB_SCHEME_UNIX] = "unix://", [OB_SCHEME_RDMA] = "rdma://"};

static bool consists_of(const char *text, const char *characters)
{
    return text[strspn(text, characters)] == '\0';
}

static bool parse_port(const char *text, uint16_t *port)
{
    if (*text == '\0' || !consists_of(text, DIGITS))
        return false;
    unsigned long value = strtoul(text, NULL, 10);
    *port = (uint16_t)value;
    return value <= UINT16_MAX;
}

/* With or without a zone, as in fe80::1%eth0. */
static bool is_ipv6(const char *text)
{
    char number[INET6_ADDRSTRLEN];
    size_t length = strcspn(text, "%");
    if (length >= sizeof number || (text[length] == '%' && !consists_of(text + length + 1, NAME_CHARACTERS)))
        return false;
    snprintf(number, sizeof number, "%.*s", (int)length, text);
    struct in6_addr unused;
    return inet_pton(AF_INET6, number, &unused) == 1;
}

/* Cuts `text` in place. Returns the host, or null if the text is no address. */
static const char *split(char *text, uint16_t *port)
{
    if (consists_of(text, DIGITS))
        return parse_port(text, port) ? "" : NULL;
    if (is_ipv6(text))
        return text;

    bool bracketed = *text == '[';
    char *host = text + bracketed;
    char *rest = host + strcspn(host, bracketed ? "]" : ":");
    if (bracketed) {
        if (*rest != ']')
            return NULL;
        *rest++ = '\0';
    }
    if (*rest != '\0' && (*rest != ':' || !parse_port(rest + 1, port)))
        return NULL;
    *rest = '\0';
    return (bracketed ? is_ipv6(host) : consists_of(host, NAME_CHARACTERS)) ? host : NULL;
}

/* Returns what follows the scheme, if there is one. */
static const char *skip_scheme(const char *text, uint8_t *scheme)
{
    for (unsigned each = 0; each < OB_SCHEME_COUNT; each++) {
        size_t length = strlen(prefixes[each]);
        if (strncasecmp(text, prefixes[each], length) == 0) {
            *scheme = (uint8_t)each;
            return text + length;
        }
    }
    return text;
}

static bool parse_path(const char *text, uint8_t scheme, ob_address *address)
{
    size_t length = strlen(text);
    while (length > 0 && strchr(SPACES, text[length - 1]) != NULL)
        length--;
    if (length == 0 || length >= sizeof address->host)
        return false;
    *address = (ob_address){.scheme = scheme};
    memcpy(address->host, text, length);
    return true;
}

bool ob_address_parse(const char *text, uint16_t default_port, ob_address *address)
{
    uint8_t scheme = OB_SCHEME_TCP;
    text = skip_scheme(text + strspn(text, SPACES), &scheme);
    if (ob_scheme_has_path(scheme))
        return parse_path(text, scheme, address);
    char copy[OB_MAX_ADDRESS_TEXT];
    size_t length = strcspn(text, SPACES);
    if (length >= sizeof copy || !consists_of(text + length, SPACES))
        return false;
    snprintf(copy, sizeof copy, "%.*s", (int)length, text);

    ob_address parsed = {.port = default_port, .scheme = scheme};
    const char *host = split(copy, &parsed.port);
    if (host == NULL || strlen(host) >= sizeof parsed.host)
        return false;
    memcpy(parsed.host, host, strlen(host));
    *address = parsed;
    return true;
}

ob_address_text ob_address_format(const ob_address *address)
{
    ob_address_text result;
    const char *prefix =
        address->scheme != OB_SCHEME_TCP && address->scheme < OB_SCHEME_COUNT ? prefixes[address->scheme] : "";
    if (ob_scheme_has_path(address->scheme))
        snprintf(result.text, sizeof result.text, "%s%s", prefix, address->host);
    else
        snprintf(result.text, sizeof result.text, strchr(address->host, ':') != NULL ? "%s[%s]:%u" : "%s%s:%u", prefix,
                 address->host, address->port);
    return result;
}
