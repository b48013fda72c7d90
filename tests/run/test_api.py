"""The C API through its header, and the Python module over it."""

import dataclasses
import importlib.util
import json
import re
import subprocess
import sys
import textwrap

import pytest
from support import DEPS, GIB, MIB, OUT_OF_MEMORY, ROOT, VRAMCAP
from support.compile import FIXTURES, compile_program, cuda_headers, link_driver

HEADER = ROOT / "include/vramcap.h"
INCLUDE = f"-I{HEADER.parent}"
NOT_ACTIVE = 4


def test_the_header_is_what_cbindgen_makes():
    cbindgen = [DEPS / "cbindgen/bin/cbindgen", "--config", "cbindgen.toml", "src/api.rs"]
    generated = subprocess.check_output(cbindgen, cwd=ROOT, text=True)
    assert generated == HEADER.read_text(), "regenerate it, as cbindgen.toml says"


def test_every_exported_function_is_safe_to_call_without_the_preload(bench):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", bench.library], text=True)
    wrapped = re.findall(r"^#define (vramcap_\w+)\(", HEADER.read_text(), re.MULTILINE)
    # The tracer's and the card reader's functions are no part of the API.
    assert sorted(wrapped) == sorted(re.findall(r"\bvramcap_(?!trace_|stand_by)\w+", symbols))


def example(bench, *flags):
    source = ROOT / "examples/c-api/main.c"
    return compile_program(source, INCLUDE, *cuda_headers(), *link_driver(bench), *flags)


@pytest.mark.parametrize("flags", [[], ["-fno-pie", "-no-pie"]], ids=["pie", "no-pie"])
def test_the_example_with_the_preload(bench, flags):
    result = bench.vramcap("run", "--limit=4GiB", "--report=r.json", "--", example(bench, *flags))
    assert result.stdout.splitlines() == [
        f"under {bench.vramcap('--version').stdout.strip()}",
        "2048 MiB under a limit of 1 GiB: refused",
        "2048 MiB as started: granted",
        "peak 2048 of 4096 MiB",
    ]
    report = json.loads((bench.folder / "r.json").read_text())
    assert [phase["name"] for phase in report["phases"]] == ["tight", "roomy", None]
    [refusal] = report["devices"][0]["refusal_groups"]
    assert (refusal["phase"], refusal["limit"]) == ("tight", GIB)


def test_the_example_without_the_preload(bench):
    result = bench.execute(example(bench), check=True)
    assert result.stdout.splitlines() == [
        "cannot lower the limit: vramcap is not preloaded",
        "2048 MiB as started: granted",
    ]


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]], ids=str)
def test_the_header_compiles_strictly(language):
    strict = ["-fsyntax-only", "-pedantic", "-Wall", "-Wextra", "-Werror", INCLUDE]
    source = ROOT / "examples/c-api/main.c"
    subprocess.run(["cc", *language, *strict, *cuda_headers(), source], check=True)


def test_bad_arguments_and_structs_of_other_sizes(bench):
    flags = [INCLUDE, *cuda_headers(), *link_driver(bench)]
    result = bench.vramcap("run", "--", compile_program(FIXTURES / "api_edges.c", *flags))
    assert (result.returncode, result.stderr) == (0, "")


def test_a_library_loaded_late_does_not_pretend_to_limit(bench):
    answers = bench.start().python(
        f"late = ctypes.CDLL({str(bench.library)!r})\n"
        "result = late.vramcap_active(), late.vramcap_lower_limit(b'1GiB', None)"
    )
    assert answers == [0, NOT_ACTIVE]


def with_module(program):
    program.python(f"import sys; sys.path.insert(0, {str(ROOT / 'python')!r}); import vramcap")
    return program


def value(program, expression):
    return program.python(f"result = {expression}")


def enter(program, name, manager):
    program.python(f"{name} = vramcap.{manager}; {name}.__enter__()")


def leave(program, name):
    program.python(f"{name}.__exit__(None, None, None)")


def raised(program, statement):
    return program.python(
        f"try:\n{textwrap.indent(statement, ' ')}\n"
        "except Exception as error: result = f'{type(error).__name__}: {error}'"
    )


def test_the_modules_fields_are_the_structs(monkeypatch):
    spec = importlib.util.spec_from_file_location("vramcap", ROOT / "python/vramcap/__init__.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "vramcap", module)
    spec.loader.exec_module(module)
    declared = re.findall(r"^  uint64_t (\w+);", HEADER.read_text(), re.MULTILINE)
    assert declared == ["size", *(field.name for field in dataclasses.fields(module.Stats))]


def test_stats_agree_with_the_card(bench):
    flags = ["--group=pair", "--limit=4GiB", "--advertise=3GiB"]
    program = with_module(bench.under_run(*flags))
    bench.under_run(*flags).alloc(512 * MIB)
    program.free(program.alloc(2 * GIB))
    program.alloc(GIB)
    assert program.try_alloc(5 * GIB) == OUT_OF_MEMORY
    assert value(program, "vars(vramcap.stats())") == {
        "real_total": 12 * GIB,
        "limit": 4 * GIB,
        "total": 3 * GIB,
        "free": program.info()[0],
        "used": program.figure("used"),
        "process_used": program.figure("process"),
        "peak": program.figure("peak"),
        "spilled": 0,
        "spilled_peak": 0,
        "refusals": 1,
        "largest_refused": 5 * GIB,
    }
    program.python("vramcap.reset_peak()")
    assert value(program, "vramcap.stats().peak") == program.figure("used")


def test_stats_take_cudas_ordinal(bench):
    bench.configure(sim_cards="12GiB,8GiB", CUDA_VISIBLE_DEVICES="1,0")
    program = with_module(bench.capped(limit="0=4GiB,1=2GiB"))
    assert value(program, "[vramcap.stats(n).limit for n in (0, 1)]") == [2 * GIB, 4 * GIB]


def test_limits_only_tighten_and_end_in_any_order(bench):
    program = with_module(bench.capped(limit="4GiB"))
    enter(program, "high", "limit('8GiB')")
    assert program.try_alloc(5 * GIB) == OUT_OF_MEMORY
    enter(program, "low", f"limit({GIB})")
    enter(program, "middle", "limit('25%')")
    assert program.try_alloc(2 * GIB) == OUT_OF_MEMORY
    leave(program, "low")
    program.alloc(3 * GIB)
    assert program.try_alloc(GIB) == OUT_OF_MEMORY
    leave(program, "middle")
    program.alloc(GIB)
    assert program.figure("peak") == 4 * GIB


def test_a_limit_binds_one_member_from_before_cuda_starts(bench):
    program = with_module(bench.start(VRAMCAP, "run", "--group=pair", "--"))
    enter(program, "low", "limit('1GiB')")
    assert program.use().try_alloc(2 * GIB) == OUT_OF_MEMORY
    bench.under_run("--group=pair").alloc(2 * GIB)
    program.alloc(GIB)


def test_a_limit_with_no_with_warns_and_a_decorator_does_not(bench):
    program = with_module(bench.capped(limit="4GiB"))
    program.python(
        "result = vramcap.limit('1GiB')(lambda: vramcap.stats().limit)() == 1 << 30 or 1 / 0"
    )
    assert program.stderr() == ""
    program.python("vramcap.limit('1GiB')")
    assert "RuntimeWarning: this limit never applied" in program.stderr()


def test_an_exception_lifts_the_limit(bench):
    program = with_module(bench.capped(limit="4GiB"))
    assert "ZeroDivisionError" in raised(program, "with vramcap.limit('1GiB'): 1 / 0")
    program.alloc(4 * GIB)


def test_an_outer_phase_resumes(bench):
    report, inner = bench.folder / "report.json", "</script>\x1b[2Jé"
    program = with_module(bench.under_run("--report", report))
    program.python(f"with vramcap.phase('build'), vramcap.phase({inner!r}): pass")
    assert program.finish() == 0
    phases = json.loads(report.read_text())["phases"]
    assert [phase["name"] for phase in phases] == ["build", inner, "build", None]


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("with vramcap.limit('4GG'): pass", 'ValueError: invalid limit "4GG"'),
        ("with vramcap.limit(8): pass", "needs a unit"),
        ("with vramcap.limit(0.5): pass", "needs a unit"),
        ("with vramcap.limit('é' * 999): pass", "ValueError: invalid limit"),
        ("with vramcap.limit('4G\\0B'): pass", "NUL"),
        ("vramcap.stats(1 << 32)", "not a CUDA ordinal"),
        ("vramcap.stats()", "Error: CUDA is not initialised"),
    ],
)
def test_mistakes_name_their_cause(bench, statement, error):
    program = with_module(bench.start(env=bench.environment(preload=True)))
    assert error in raised(program, statement)


def test_a_bad_setting_is_the_error(bench):
    program = with_module(bench.start(env=bench.environment(preload=True, limit="8")))
    assert "VRAMCAP_LIMIT" in raised(program, "vramcap.reset_peak()")


def test_without_the_preload_the_module_says_how_to_start(bench):
    program = with_module(bench.start())
    assert value(program, "vramcap.active()") is False
    for statement in ["vramcap.stats()", "vramcap.version()", "with vramcap.limit('1G'): pass"]:
        assert re.match("NotActiveError: .*`vramcap run", raised(program, statement))
