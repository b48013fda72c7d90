"""The release in an image with the oldest glibc that it promises. `scripts/check-release` runs this."""

import shutil

from support import DEPS
from support.compile import FIXTURES, compile_program, cuda_headers
from support.images import Engine, import_image
from support.podman import machine_with_podman

OLD = DEPS / "glibc-2.28/x86_64-conda-linux-gnu/sysroot"


def test_the_cap_holds_in_an_image_that_has_only_glibc_2_28(bench):
    link = f"--sysroot={OLD}", f"-B{OLD}/usr/lib64", f"-L{OLD}/usr/lib64", f"-L{OLD}/lib64"
    driver = bench.card_libraries / "libcuda.so.1"
    ask = compile_program(FIXTURES / "groups/ask.c", *link, *cuda_headers(), driver)
    machine = machine_with_podman(bench)
    root = bench.folder / "local/old"
    (root / "lib64").mkdir(parents=True)
    names = "ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0"
    for file in *(OLD / "lib64" / it for it in names), *bench.card_libraries.glob("*.so.1"):
        shutil.copy(file, root / "lib64")
    shutil.copy(ask, root)
    machine.write_policy('[user.alice]\nlimit = "6GiB"')
    engine = Engine(machine, "podman", "alice")
    import_image(machine, "podman", "alice", "old", "/usr/local/old")
    engine.imported.add("old")
    version = engine.shell(f"{engine.run('--rm', 'old')} /lib64/libc.so.6").stdout
    assert "version 2.28" in version
    inside = engine.start(f"{engine.under_run('--group g --limit 2GiB', image='old')} /ask")
    assert inside.ask(2050) == (False, 2048) and inside.gets(2048)
    assert engine.groups() == {"g": 2048} and bench.judge.figure("used") == 2048 << 20
