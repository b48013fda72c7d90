"""vLLM, unmodified, on the simulated card. A start is slow, so each one shows several things."""

import json
import re

import pytest
from support import GIB, MIB, wait_until
from support.cards import Kind, fill
from support.vllm import LLAMA_8B, PATIENCE, SMALL, cache_tokens, generate, serve

pytestmark = [pytest.mark.clients, pytest.mark.timeout(2 * PATIENCE)]

# vLLM leaves this much of what it is shown, and room for its activations besides.
ITS_MARGIN = GIB
# One card for all, so that a kernel is compiled once.
L4 = Kind("l4", context=200 * MIB, first_launch=48 * MIB)
TOTAL, OVERHEAD = 22_574 * MIB, L4.context + L4.first_launch
# Fewer graphs and smaller batches make a shorter start.
EAGER = "--enforce-eager", "--max-num-seqs=4"
COMPILED = "--max-num-seqs=4", '--kernel-config={"enable_jit_warmup": false}'


def ran_whole(log):
    assert "vramcap-sim:" not in log and "hook failed" not in log, log
    assert "vramcap: refused" not in log, log


def was_compiled(log):
    assert re.search(r"torch.compile .*took", log) and "Graph capturing finished" in log, log


def test_two_servers_share_a_card_and_each_fills_its_own_part(bench):
    L4.set_up(bench)
    model = SMALL.save(bench.folder / "small")
    sizes = {"eager": 7 * GIB, "compiled": 3 * GIB}

    def server(group, arguments):
        flags = "--simulate", L4.card, "--group", group
        flags += "--limit", sizes[group], "--reserve", sizes[group]
        return serve(bench, *flags, model=model, arguments=arguments)

    def groups():
        listed = json.loads(bench.vramcap("status", "--json", check=True).stdout)["groups"]
        return {group["name"]: group for group in listed}

    def has_its_reserve(name):
        # A group is listed before its bid is made.
        return any(it["reserve"] == sizes[name] for it in groups().get(name, {}).get("devices", []))

    def is_filled(server, size, held):
        cache = cache_tokens(server.log.read_text()) * SMALL.token_bytes
        return size - ITS_MARGIN - 512 * MIB < cache + OVERHEAD < held <= size - ITS_MARGIN

    with server("eager", EAGER) as eager:
        eager.wait_until_ready()
        alone = bench.judge.figure("used")
        assert is_filled(eager, sizes["eager"], alone), eager.log.read_text()
        answer = eager.complete("w5 w6 w7", 8, logprobs=1)
        assert answer["usage"]["completion_tokens"] == 8
        assert answer["choices"][0]["text"].split() == ["w0"] * 8
        assert bench.judge.figure("peak") <= sizes["eager"]
        assert groups()["eager"]["members"][0]["label"] == "VLLM::EngineCore"
        assert "VLLM::EngineCore" in bench.vramcap("status").stdout
        # It has just taken most of its limit in a few steps, and is not growing.
        health = "health", "eager", "--full-within", "10m"
        wait_until(lambda: bench.vramcap(*health).returncode == 0, 15)

        with server("compiled", COMPILED) as compiled:
            wait_until(lambda: has_its_reserve("compiled"), PATIENCE)
            # While the second one starts, a neighbour takes all that it is given.
            taken = fill(bench.under_run("--simulate", L4.card, "--group", "greedy"))
            assert 0 < TOTAL - sum(sizes.values()) - taken < GIB
            before = bench.judge.figure("used")
            compiled.wait_until_ready()
            log = compiled.log.read_text()
            was_compiled(log)
            held = bench.judge.figure("used") - before
            assert is_filled(compiled, sizes["compiled"], held), log
            for it in eager, compiled:
                assert it.complete("w5 " * 2000, 8)["usage"]["completion_tokens"] == 8
                ran_whole(it.log.read_text())
            assert bench.judge.figure("peak") <= sum(sizes.values()) + taken + L4.context


def test_a_config_alone_tells_which_context_fits_a_card(bench):
    L4.set_up(bench)
    model = LLAMA_8B.save(bench.folder / "8b", with_tokenizer=False)
    whole = {"model": model, "skip_tokenizer_init": True, "enforce_eager": True}
    attempts = [whole, whole | {"max_model_len": 8192}]
    log, outputs = generate(bench, "--simulate", L4.card, attempts=attempts)
    ran_whole(log)
    assert re.search(r"To serve at least one request .* \(131072\), \(16.0 GiB KV cache", log)
    assert all(it["tokens"] == [0] * 8 for it in outputs) and len(outputs) == 6

    tokens = cache_tokens(log)
    assert f"for 8,192 tokens per request: {tokens / 8192:.2f}x" in log
    activations = float(re.search(r"([\d.]+) GiB kept for transient activations", log)[1]) * GIB
    room = TOTAL - OVERHEAD - LLAMA_8B.weight_bytes - activations - ITS_MARGIN
    # The rest is vLLM's tables and buffers, and each layer's rounding to 2 MiB.
    assert room - 400 * MIB < tokens * LLAMA_8B.token_bytes <= room
    counted = OVERHEAD + LLAMA_8B.weight_bytes + tokens * LLAMA_8B.token_bytes
    assert counted < bench.judge.figure("peak") <= TOTAL


def test_a_compiled_llm_generates_text_within_its_limit(bench):
    L4.set_up(bench)
    arguments = {"model": SMALL.save(bench.folder / "small"), "max_num_seqs": 4}
    arguments["kernel_config"] = {"enable_jit_warmup": False}
    flags = "--simulate", L4.card, "--limit", "7GiB", "--report", bench.folder / "report.json"
    log, outputs = generate(bench, *flags, attempts=[arguments])
    ran_whole(log)
    was_compiled(log)
    assert [it["text"].split() for it in outputs] == [["w0"] * 8] * 6
    assert "read a value that no kernel computed" in log
    assert 7 * GIB - ITS_MARGIN - 512 * MIB < bench.judge.figure("peak") <= 7 * GIB
    assert "VLLM::EngineCore" in (bench.folder / "report.json").read_text()
    # A GPU must not find what was compiled and timed here.
    assert re.search(r"vllm-cache/vramcap-simulated/torch_compile_cache", log)
