#include "link/address.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SCHEME "tcp://"
#define SPACES " \t\r\n"
#define DIGITS "0123456789"
#define NAME_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-_"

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

bool ob_address_parse(const char *text, uint16_t default_port, ob_address *address)
{
    text += strspn(text, SPACES);
    if (strncasecmp(text, SCHEME, strlen(SCHEME)) == 0)
        text += strlen(SCHEME);
    char copy[OB_MAX_ADDRESS_TEXT];
    size_t length = strcspn(text, SPACES);
    if (length >= sizeof copy || !consists_of(text + length, SPACES))
        return false;
    snprintf(copy, sizeof copy, "%.*s", (int)length, text);

    ob_address parsed = {.port = default_port};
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
    snprintf(result.text, sizeof result.text, strchr(address->host, ':') != NULL ? "[%s]:%u" : "%s:%u", address->host,
             address->port);
    return result;
}
