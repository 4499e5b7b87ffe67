#include "cli/via/script.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "cli/via/tunnel.h"
#include "link/core/crypto.h"

/* A copy gets its name only once its digest is right. Each use renews its date, and a copy unused for 30 days goes. */
static const char script_format[] =
    "h=%s; r=%s; m=$(uname -sm); "
    "say() { echo; echo \"" OB_TUNNEL_MARK "$*\"; }; "
    "ok() { [ \"$(sha256sum <\"$1\")\" = \"$h  -\" ]; }; "
    "[ \"$m\" = \"Linux %s\" ] || { "
    "f=$(PATH=$PATH:$HOME/.local/bin; command -v outboard) && exec \"$f\" host $r; say " OB_SCRIPT_MACHINE
    "$m; exit 1; }; "
    "d=${XDG_CACHE_HOME:-$HOME/.cache}/outboard-via; f=$d/outboard-$h; "
    "[ -x \"$f\" ] && ok \"$f\" || ( "
    "umask 077; mkdir -p \"$d\" && t=$(mktemp \"$d/outboard-part.XXXXXX\") || exit; "
    "tidy() { rm -f \"$t\"; }; trap tidy EXIT; trap exit HUP PIPE TERM; "
    "say " OB_SCRIPT_SEND "; head -c %zu >\"$t\" && ok \"$t\" && chmod 700 \"$t\" && mv -f \"$t\" \"$f\" || exit; "
    "find \"$d\" -name \"outboard-*\" -type f -mtime +30 -delete; : "
    ") || { say " OB_SCRIPT_NO_COPY "; exit 1; }; "
    "touch \"$f\" 2>/dev/null; \"$f\" version >/dev/null || { say " OB_SCRIPT_NO_START
    "; exit 1; }; exec \"$f\" host $r";

ob_status ob_program_load(ob_program *program, ob_error *error)
{
    struct stat file;
    void *bytes = MAP_FAILED;
    int fd = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && fstat(fd, &file) == 0)
        bytes = mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    int cause = errno;
    if (fd >= 0)
        close(fd);
    if (bytes == MAP_FAILED)
        return ob_error_set(error, OB_SYSTEM, "cannot read its own executable (%s); mount /proc", strerror(cause));
    *program = (ob_program){.bytes = bytes, .size = (size_t)file.st_size};

    unsigned char digest[32];
    struct utsname system;
    ob_sha256(bytes, program->size, digest);
    uname(&system);
    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(program->digest + 2 * i, 3, "%02x", digest[i]);
    snprintf(program->machine, sizeof program->machine, "%s", system.machine);
    return OB_OK;
}

ob_script ob_script_make(const ob_program *program, const char *role)
{
    ob_script script;
    snprintf(script.text, sizeof script.text, script_format, program->digest, role, program->machine, program->size);
    return script;
}
