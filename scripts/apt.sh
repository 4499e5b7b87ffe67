# The system's packages, for the set-up scripts. apt checks each against the hash in its archive's signed list.
as_root=
[ "$(id -u)" = 0 ] || as_root=sudo

missing_of() {
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || printf ' %s' "$package"
    done
}

# One at a time, since .ci/run sets up while it builds.
apt_get() { mkdir -p .deps && flock .deps/apt.lock $as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"; }
update_lists() { apt_get update; }

install_packages() {
    if ! command -v dpkg-query >/dev/null; then
        command -v cmake >/dev/null && command -v ninja >/dev/null && return
        echo "setup: this is not Debian or Ubuntu; install the equivalents of: $*" >&2
        return 1
    fi
    missing=$(missing_of "$@")
    [ -n "$missing" ] || return 0
    echo "setup: installing$missing"
    # shellcheck disable=SC2086 # a list of words
    update_lists && apt_get install -y --no-install-recommends $missing && return
    echo "setup: could not install packages; as root, run: apt-get install$missing" >&2
    return 1
}
