"""The command's help, completions and man pages, and where it puts its libraries.

scripts/check-release and scripts/check-install try the ways of installing.
"""

import os
import re
import shlex
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest
from support import ROOT, VRAMCAP


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def subcommands():
    listed = output(VRAMCAP, "--help").split("Commands:\n")[1].split("\n\n")[0]
    return sorted(set(re.findall(r"^  (\w+)", listed, re.MULTILINE)) - {"help"})


def test_version_is_the_packages():
    package = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    assert output(VRAMCAP, "--version") == f"vramcap {package['version']}\n"


def test_the_examples_in_the_help_use_real_commands_and_flags():
    examples = re.findall(r"^  vramcap (.*)", output(VRAMCAP, "--help"), re.MULTILINE)
    assert len(examples) >= 3
    for example in examples:
        output(VRAMCAP, *shlex.split(example.split(" -- ")[0]), "--help")


def test_bash_completes_a_flag():
    script = f"""source <({shlex.quote(str(VRAMCAP))} completions bash)
        COMP_WORDS=(vramcap run --head) COMP_CWORD=2
        _vramcap vramcap --head run; echo "${{COMPREPLY[@]}}" """
    assert output("bash", "-c", script) == "--headroom\n"


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_are_told_of_every_command(shell):
    script = output(VRAMCAP, "completions", shell)
    assert all(word in script for word in [*subcommands(), "spill-above"])


def test_each_command_has_a_man_page(tmp_path):
    folder = tmp_path / "man1"
    output(VRAMCAP, "man", folder)
    pages = {"vramcap.1", *(f"vramcap-{name}.1" for name in subcommands())}
    assert {page.name for page in folder.iterdir()} == pages
    assert r"\-\-headroom" in (folder / "vramcap-run.1").read_text()
    assert output(VRAMCAP, "man") == (folder / "vramcap.1").read_text()


@pytest.mark.parametrize("arguments", [["man"], ["completions", "bash"], ["--help"]])
def test_a_closed_pipe_is_no_failure(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [VRAMCAP, *arguments], stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def preloaded(bench, data_home):
    """The library that the loader has really mapped into a child."""
    environment = bench.base | {"XDG_DATA_HOME": str(data_home)}
    result = bench.vramcap("run", "--", "cat", "/proc/self/maps", env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return Path(re.search(r"/.*/libvramcap\.so$", result.stdout, re.MULTILINE)[0])


@pytest.mark.parametrize("name", ["Ada Lovelace", "c:", "$LIB"])
def test_a_folder_that_ld_preload_cannot_name_is_passed_over(bench, name):
    assert bench.folder not in preloaded(bench, bench.folder / name).parents


def test_a_folder_that_others_can_change_is_passed_over(bench):
    (bench.folder / "vramcap").mkdir()
    (bench.folder / "vramcap").chmod(0o777)
    assert bench.folder not in preloaded(bench, bench.folder).parents


def test_a_damaged_library_is_replaced(bench):
    # Root's library goes where other users can read it, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        library = preloaded(bench, folder)
        assert Path(folder) in library.parents
        whole = library.read_bytes()
        library.write_bytes(whole[:4096])
        assert preloaded(bench, folder).read_bytes() == whole


def test_the_build_stops_on_another_architecture(tmp_path):
    script = tmp_path / "build-script"
    output("rustc", "--edition=2024", "-o", script, ROOT / "build.rs")

    def said_on(arch):
        parts = {"ARCH": arch, "OS": "linux", "ENV": "gnu"}
        environment = {f"CARGO_CFG_TARGET_{part}": value for part, value in parts.items()}
        return output(script, env=environment | {"TARGET": f"{arch}-unknown-linux-gnu"})

    assert re.search("cargo::error=vramcap needs x86-64 .* not riscv64", said_on("riscv64"))
    assert "cargo::error" not in said_on("x86_64") + said_on("aarch64")
