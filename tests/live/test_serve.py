"""`serve`, as its clients see it."""

import json
import math
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from conftest import mtp, write
from servers import serving

import sim
from sim.assembly.setup import resolve
from sim.live.serve import store
from sim.live.serve.simulation import LiveSimulation
from sim.live.serve.text import Stops
from sim.results.result import Result
from sim.scenario.loading import from_mapping
from sim.workload.spec import RequestSpec

ENGINE = {"scheduler": "vllm", "max_model_len": 4096, "speculative_config": mtp(2)}
KEY = "sk-test-0123456789"
PROMPT = "The amber fox sleeps near the"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving({"engine": ENGINE}, "--api-key", KEY, folder=tmp_path_factory.mktemp("serve") / "run") as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key=KEY, max_retries=0) as opened:
        yield opened


def until(condition):
    for _ in range(400):
        if condition():
            return True
        time.sleep(0.025)
    return False


def test_the_text_is_that_of_a_run_whole_or_streamed(client):
    request = {"prompt": PROMPT, "input_len": 1, "output_len": 40, "temperature": 0}
    expected = sim.run({"workload": {"requests": [request]}}).outputs[0]["text"]
    asked = {"model": client.models.list().data[0].id, "prompt": PROMPT, "max_tokens": 40, "temperature": 0}
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens, last.choices) == (len(PROMPT), 40, [])
    assert (whole.usage.prompt_tokens_details.cached_tokens, last.usage.prompt_tokens_details.cached_tokens) == (0, 16)
    salted = client.completions.create(**asked, extra_body={"cache_salt": "a"})
    assert salted.usage.prompt_tokens_details.cached_tokens == 0


def test_a_seed_fixes_a_sample(client):
    def texts(**more):
        answer = client.completions.create(model="m", prompt=PROMPT, max_tokens=60, temperature=1, **more)
        return [choice.text for choice in answer.choices]

    assert texts(seed=1) == texts(seed=1) != texts(seed=2)
    assert texts() != texts() and len(set(texts(n=3, seed=1))) == 3


def test_logprobs_on_both_routes(client):
    odds = client.completions.create(model="m", prompt=PROMPT, max_tokens=9, temperature=0, logprobs=20).choices[0]
    assert "".join(odds.logprobs.tokens) == odds.text and odds.logprobs.text_offset == list(range(9))
    for token, logprob, top in zip(odds.logprobs.tokens, odds.logprobs.token_logprobs, odds.logprobs.top_logprobs):
        assert top[token] == logprob == max(top.values()) and 0.98 < sum(map(math.exp, top.values())) <= 1.0001
    messages = [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]
    asked = {"model": "m", "messages": messages, "max_completion_tokens": 9, "temperature": 0}
    whole = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3).choices[0]
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)]
    assert deltas[0].role == "assistant" and "".join(delta.content for delta in deltas) == whole.message.content
    assert [len(entry.top_logprobs) for entry in whole.logprobs.content] == [3] * 9


def test_an_answer_ends_by_itself_unless_eos_is_ignored(client):
    asked = {"model": "m", "messages": [{"role": "user", "content": "a " * 2000}]}
    natural = client.chat.completions.create(**asked)
    endless = client.chat.completions.create(**asked, extra_body={"ignore_eos": True})
    assert (natural.usage.completion_tokens, natural.choices[0].finish_reason) == (64, "stop")
    assert (endless.usage.total_tokens, endless.choices[0].finish_reason) == (4096, "length")


def test_a_stop_string_ends_the_text(client):
    asked = {"model": "m", "prompt": PROMPT, "max_tokens": 80, "temperature": 0}
    whole, cut = (client.completions.create(**asked, stop=stop).choices[0] for stop in (None, ". "))
    assert (cut.text, cut.finish_reason) == (whole.text.partition(". ")[0], "stop")
    stops = Stops(["END"])
    assert [stops.pass_on(text, False) for text in ("the E", "N", "D of")] == ["the", " ", ""] and stops.found


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ("{not json", None),
        ("[]", None),
        ({}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [5, 999]}, "prompt"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 4096}, "max_tokens"),
        ({"prompt": "a" * 200_000}, "max_tokens"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "logprobs": 99}, "logprobs"),
        ({"prompt": "a", "stream": "perhaps"}, "stream"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_the_apis_error(server, body, param):
    content = body if isinstance(body, str) else json.dumps(body)
    response = httpx.post(server.url + "/v1/completions", content=content, headers={"Authorization": f"Bearer {KEY}"})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)


def test_the_key_guards_the_api_and_not_the_health(server):
    with pytest.raises(openai.AuthenticationError), openai.OpenAI(base_url=server.url + "/v1", api_key="no") as other:
        other.models.list()
    assert server.post(prompt="a").status_code == 401
    assert httpx.get(server.url + "/health").status_code == 200 and KEY not in server.log
    assert httpx.get(server.url + "/v2").json()["error"]["type"] == "invalid_request_error"


def test_a_large_body_is_refused_before_it_is_read(server):
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9999999999\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=10) as connection:
        connection.sendall(head.encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 413")


def test_clients_that_leave_a_full_queue_and_the_saved_run():
    scenario = {"mode": "timing", "engine": {"max_num_seqs": 1}}
    with serving(scenario, "--max-requests", 2) as server, ThreadPoolExecutor() as pool:
        assert server.post(prompt=[7] * 300, max_tokens=5).json()["choices"][0]["text"] == " the of and to in"
        endless = {"prompt": "a", "max_tokens": 100_000}
        with httpx.stream("POST", server.url + "/v1/completions", json=endless | {"stream": True}):
            waiting = pool.submit(server.post, prompt="b", max_tokens=3)
            assert until(lambda: server.metric("fastdeploy:num_requests_waiting") == 1)
            assert server.post(prompt="c").status_code == 429
        assert waiting.result().json()["usage"]["completion_tokens"] == 3
        with pytest.raises(httpx.TimeoutException):
            httpx.post(server.url + "/v1/completions", json=endless, timeout=0.3)
        assert until(lambda: server.metric("fastdeploy:num_requests_running") == 0)
        cut_off = pool.submit(server.post, **endless)
        assert until(lambda: server.metric("fastdeploy:num_requests_running") == 1)
        status, summary = server.stop(signal.SIGTERM)
        assert cut_off.result().status_code == 503
    assert (status, summary["completed"], summary["aborted"], summary["total_input_tokens"]) == (0, 2, 3, 301)
    assert "Traceback" not in server.log
    assert [row["input_len"] for row in sim.run("served/scenario.yaml", {"workload.limit": 1}).requests] == [300]


def test_a_fault_garbles_served_text_and_fails_the_saved_run(cli):
    with serving({"faults": ["window_mask_left_out"], "numerics": {"model": "embedded-hybrid"}}) as server:
        server.post(prompt=PROMPT, max_tokens=30)
        status, _ = server.stop()
    assert status == 1 and cli("explain", "served", "--json").json["kernel"] == "attention"


def test_it_says_when_it_cannot_keep_up():
    write("slow.py", "import time, sim_kernels as s\nf = lambda *a, **k: time.sleep(0.1) or s.paged_attention(*a, **k)")
    with serving({"numerics": {"attention": "slow.py:f"}}) as server:
        server.post(prompt="a", max_tokens=6)
        assert server.metric("mixstep:clock_lag_seconds_total") > 0.3
        _, summary = server.stop()
    assert "cannot keep up with the clock" in server.log and "could not keep up" in summary["notes"][-1]


def test_a_port_in_use_is_refused(cli, server):
    done = cli("serve", "--port", httpx.URL(server.url).port)
    assert done.status == 2 and "--port" in done.err


@pytest.mark.parametrize("mode", ["timing", "numeric"])
def test_requests_from_outside_give_the_rows_of_a_run_from_little_memory(monkeypatch, mode):
    monkeypatch.setattr(store, "_RECENT", 16)
    workload = {"num_prompts": 80, "request_rate": 20, "input_len": [5, 60], "output_len": [1, 12]}
    scenario = {"mode": mode, "engine": ENGINE, "workload": workload | {"shared_prefix_len": 40}}
    run = sim.run(scenario)
    live = LiveSimulation(resolve(from_mapping(scenario)), observers=[])
    with live.serving():
        for spec in run.simulation.workload.specs:
            while live.next_event_ns is not None and live.next_event_ns < spec.arrival_ns:
                live.step()
            live.submit(RequestSpec(spec.id, spec.arrival_ns, spec.input_len, spec.output_len, spec.shared_prefix_len))
        assert len(live.requests._in_memory) < 30
    assert (Result(live).requests, Result(live).outputs) == (run.requests, run.outputs) and Result(live).passed


def test_an_answer_that_ends_at_a_stop_string_is_completed():
    with serving({"mode": "timing"}) as server:
        usage = server.post(prompt="hi", stop=[" and"], max_tokens=500).json()["usage"]
        assert server.metric("fastdeploy:e2e_request_latency_seconds_count") == 1
        _, summary = server.stop()
    assert (summary["completed"], summary["aborted"], usage["completion_tokens"]) == (1, 0, 3)
    assert 3 <= summary["total_output_tokens"] < 100 and summary["mean_ttft_ms"]


def test_a_servers_record_has_the_step_of_each_finding(monkeypatch):
    monkeypatch.setattr("sim.engine.step_log.SAMPLED_STEPS", 4)
    scenario = {"faults": ["missing_qkv_offset"], "engine": {"speculative_config": mtp(1)}}
    live = LiveSimulation(resolve(from_mapping(scenario)), observers=[])
    with live.serving():
        for n in range(40):
            live.submit(RequestSpec(n, n * 50_000_000, 20, 20))
    result = Result(live)
    wanted = {finding["step"] for finding in result.summary["correctness"]["findings"]}
    assert len(wanted) > 20 and wanted <= {step["step"] for step in result._record["steps"]}
