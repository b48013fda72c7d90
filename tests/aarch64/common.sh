#!/usr/bin/env bash
# Sourced in the repository's root by the scripts that test aarch64 on x86-64.
scripts/fetch-deps >/dev/null
deps=$(scripts/fetch-deps --aarch64)
tools=$deps/aarch64-tools/bin
cross=$tools/aarch64-conda-linux-gnu-
build=$PWD/target/aarch64/aarch64-unknown-linux-gnu/debug

# Fills $build. The arguments go to Cargo.
cross_build() {
    RUSTC=$tools/rustc CARGO_TARGET_DIR=$PWD/target/aarch64 CARGO_PROFILE_DEV_DEBUG=false \
        CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=${cross}gcc \
        "$tools/cargo" build --locked --target aarch64-unknown-linux-gnu "$@"
}

export VRAMCAP_TEST_DEPS=$deps VRAMCAP_TEST_BUILD=$build
