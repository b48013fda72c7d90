#!/usr/bin/env bash
# What the scripts that check an installation share. They source it from the checkout's root.
root=$PWD
work=$(mktemp -d)
# Under a closed folder, root's libraries would go elsewhere.
chmod 755 "$work"
trap 'rm -rf "$work"' EXIT

step() {
    echo "${0##*/} (${SECONDS}s): $*"
}

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

pip_install() {
    python3 -m venv "$work/$1"
    nice "$work/$1/bin/pip" install --quiet --disable-pip-version-check \
        --constraint "$root/scripts/requirements.txt" cuda-bindings "$2"
}

# Runs a command as a new user whose home is $work/$1, with that installation alone.
as_user() {
    local home=$work/$1
    (cd "$home" && env -i HOME="$home" PATH="$home/bin:/usr/bin:/bin" \
        VRAMCAP_CONFIG=/dev/null VRAMCAP_STATE_DIR="$home/state" "${@:2}")
}

check_cap() {
    step "the cap, installed by $1"
    as_user "$1" vramcap run --simulate 12GiB --limit 4GiB -- "$2" - "${@:3}" \
        <tests/install/probe.py
    local library
    library=$(as_user "$1" vramcap env --format path)
    [[ -f $library && $library == "$work/$1/"* ]] || fail "vramcap env gave '$library'"
}

check_symbol_versions() {
    local newest
    # The simulated runtime's fronts use nothing of glibc, and need only that runtime.
    newest=$(readelf --version-info "$1" | sed -n 's/.*\(GLIBC_[0-9.]\+\).*/\1/p' |
        sort -V | tail -n 1)
    printf '%s\n' "$newest" GLIBC_2.28 | sort -V --check=quiet || fail "$1 needs $newest"
}
