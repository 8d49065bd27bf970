"""A run's page answers: when was it slow, which request, and why?"""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from conftest import CONFIGS, write

import sim
from sim_dashboards import failure, words

SHORT = {"mode": "timing", "workload": {"num_prompts": 4, "input_len": 50, "output_len": 4}}

BURST_S = 130
TIME_ROW = """title => { const plot = document.getElementById('time');
    return plot.data.find(trace => plot.layout['yaxis' + trace.yaxis.slice(1)].title.text.startsWith(title)); }"""


@pytest.fixture(scope="module")
def burst(tmp_path_factory):
    """Steady traffic with one burst. It has more steps than a page keeps, and more than wait to be sorted out."""
    folder = tmp_path_factory.mktemp("pages")
    requests = [(n / 10, 300, 30 + n % 40) for n in range(5000)] + [(BURST_S + 0.05, 3000, 150)] * 30
    lines = [",".join(map(str, request)) for request in sorted(requests)]
    workload = {"trace": str(write(folder / "t.csv", "\n".join(["arrival_s,input_len,output_len", *lines])))}
    scenario = {"mode": "timing", "engine": {"scheduler": "vllm"}, "slo": {"ttft_ms": 300}, "workload": workload}
    return sim.run(scenario).save(folder / "burst")


def rows_of(folder):
    with open(Path(folder, "requests.csv")) as file:
        return list(csv.DictReader(file))


def listed(page):
    return [int(text) for text in page.locator("#request-table tbody a").all_inner_texts()]


def choose_step(page, number):
    page.fill("#step-number", str(number))
    page.press("#step-number", "Enter")


def shown_steps(page):
    first, last = re.match(r"Step (\d+)(?: to (\d+))?", page.inner_text("#step-title")).groups()
    return range(int(first), int(last or first) + 1)


def test_the_worst_minute_is_named_drawn_and_reached_by_keyboard(burst, visit):
    page = visit(burst)
    assert page.inner_text("#verdict").startswith("SLO M") and "worst minute starts at 120 s" in page.inner_text(
        ".banner"
    )
    late = [row for row in rows_of(burst) if row["meets_slo"] == "False"]
    queued = sum(float(row["queue_ms"]) for row in late) / sum(float(row["ttft_ms"]) for row in late)
    assert f"spend {queued:.0%} of it in the queue" in page.inner_text(".banner")
    window = [row for row in rows_of(burst) if BURST_S <= float(row["arrival_s"]) < BURST_S + 5]
    ttft, met = (page.evaluate(TIME_ROW, title) for title in ("TTFT", "SLO met"))
    at = ttft["x"].index(BURST_S + 2.5)
    assert (
        max(ttft["y"]) == ttft["y"][at] == pytest.approx(np.percentile([float(row["ttft_ms"]) for row in window], 99))
    )
    assert min(met["y"]) == met["y"][at] == pytest.approx(100 * np.mean([row["meets_slo"] == "True" for row in window]))
    assert page.evaluate(TIME_ROW, "Arrivals")["y"][at] == len(window) / 5
    assert f"the last at {float(late[-1]['arrival_s']):.4g} s" in page.inner_text(".banner")
    page.press("#worst", "Enter")
    for chart in ("time", "requests"):
        page.wait_for_function(f"String(document.getElementById('{chart}').layout.xaxis.range) == '120,180'")
    assert "of 630 requests" in page.inner_text("#request-count")


@pytest.mark.slow
def test_a_drag_on_one_time_chart_zooms_the_others(burst, visit):
    page = visit(burst)
    area = page.locator("#requests .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], y := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.4 * box["width"], y, steps=4)
    page.mouse.up()
    ranges = "['time', 'requests'].map(id => document.getElementById(id).layout.xaxis.range)"
    page.wait_for_function(f"(([a, b]) => a[1] < 250 && String(a) == String(b))({ranges})")
    page.get_by_text("Whole run").click()
    page.wait_for_function(f"{ranges}.every(range => range[1] > 490)")


def test_the_table_sorts_and_filters(burst, visit):
    page, rows = visit(burst), rows_of(burst)

    def slowest(name):
        return int(max(rows, key=lambda row: float(row[name]))["request"])

    assert listed(page)[0] == slowest("ttft_ms") and "missed TTFT" in page.inner_text("#request-table")
    for _ in range(2):
        page.locator("#request-table").get_by_text("End-to-end (ms)").press("Enter")
    assert listed(page)[0] == slowest("e2el_ms") and f"request {listed(page)[0]}" in page.inner_text("#life h3")
    page.fill("#request-search", "ttft > 1500")
    assert set(listed(page)) == {int(row["request"]) for row in rows if float(row["ttft_ms"]) > 1500} != set()
    page.fill("#request-search", "")
    page.select_option("#request-kind", "missed the SLO")
    assert f"of {sum(row['meets_slo'] == 'False' for row in rows)} requests" in page.inner_text("#request-count")


@pytest.mark.slow
def test_every_step_of_the_slowest_request_is_there_and_any_other_has_a_command(burst, visit, cli):
    page = visit(burst)
    slowest = rows_of(burst)[listed(page)[0]]
    names = [re.findall(r"\d+", text) for text in page.locator("#life-steps a").all_inner_texts()]
    steps = sorted(number for name in names for number in range(int(name[0]), int(name[-1]) + 1))
    assert steps == list(range(steps[0], steps[-1] + 1)) and len(steps) >= int(slowest["output_len"])
    page.locator("#life-steps tr", has_text="prefill of").first.locator("a").press("Enter")
    assert slowest["request"] in page.locator("#step-table a").all_inner_texts()
    choose_step(page, steps[-20])
    assert steps[-20] in shown_steps(page) and not page.inner_text("#step-missing")

    record = json.loads((burst / "record.json").read_text())
    absent = next(
        a["step"] + a["count"]
        for a, b in zip(record["steps"], record["steps"][1:])
        if b["step"] > a["step"] + a["count"]
    )
    choose_step(page, absent)
    cli(*shlex.split(page.inner_text("#step-missing code"))[1:], "--out", "again")
    again = visit("again")
    assert absent in shown_steps(again) and not again.inner_text("#step-missing")
    page.fill("#request-search", "4000")
    page.locator("#request-table tbody a").click()
    cli(*shlex.split(page.inner_text("#life code"))[1:], "--out", "request")
    life = visit("request").inner_text("#life")
    assert "request 4000" in life and "prefill of 300 tokens" in life and "--show-request" not in life


@pytest.mark.slow
def test_a_life_has_its_preemptions_and_adds_up(cli, visit):
    engine = {"scheduler": "vllm", "num_gpu_blocks_override": 60}
    workload = {"num_prompts": 8, "input_len": 100, "output_len": 200}
    cli(write("s.yaml", {"mode": "timing", "engine": engine, "workload": workload}), "--out", "run")
    page = visit("run")
    page.select_option("#request-kind", "preempted")
    page.locator("#request-table tbody a").first.click()
    row = rows_of("run")[listed(page)[0]]
    phases = [float(ms.replace(",", "")) for ms in re.findall(r"([\d,.]+) ms", page.inner_text("#phases"))]
    assert page.locator("#life .preempted").count() == int(row["preemptions"]) > 0
    assert sum(phases) == pytest.approx(float(row["e2el_ms"]), abs=2)


@pytest.mark.parametrize(("blocks", "is_named"), [(300, True), (3000, False)])
def test_evicted_sessions_are_named(cli, blocks, is_named):
    workload = {"num_prompts": 8, "turns": 2, "think_time_s": 3, "input_len": 1500, "output_len": 10}
    engine = {"scheduler": "vllm", "num_gpu_blocks_override": blocks}
    cli(write("s.yaml", {"mode": "timing", "engine": engine, "workload": workload}), "--out", "run")
    assert ("Later turns found only" in Path("run/dashboard.html").read_text()) == is_named


@pytest.mark.slow
def test_a_life_has_its_wait_for_host_memory(cli, visit):
    engine = {"scheduler": "vllm", "num_gpu_blocks_override": 300, "kv_offloading_size": 8}
    workload = {"num_prompts": 8, "turns": 2, "think_time_s": 3, "input_len": 1500, "output_len": 10}
    cli(write("s.yaml", {"mode": "timing", "engine": engine, "workload": workload}), "--out", "run")
    loaded = max(rows_of("run"), key=lambda row: float(row["kv_load_ms"]))
    page = visit("run")
    page.locator("#request-table").get_by_role("link", name=loaded["request"], exact=True).click()
    assert f"loading KV {round(float(loaded['kv_load_ms']), 2):g} ms" in page.inner_text("#phases")


@pytest.mark.parametrize("temperature", [pytest.param(0, marks=pytest.mark.slow), 0.8])
def test_a_finding_leads_to_its_rows_its_block_and_both_texts(cli, visit, temperature):
    broken = [CONFIGS / "faults/missing_qkv_offset.yaml", "--set", f"numerics.temperature={temperature}"]
    findings = cli(*broken, "--out", "run", "--json").json["correctness"]["findings"]
    cli(*broken, "--set", "faults=[]", "--out", "healthy", "--no-dashboard")
    page = visit("run", dark=True)
    page.locator("#findings a").first.click()
    wrong = page.locator("#step-table tr.wrong")
    hit = {finding["request"] for finding in findings if finding["step"] == findings[0]["step"]}
    assert set(map(int, wrong.locator("a").all_inner_texts())) == hit and "✗" in wrong.first.inner_text()
    assert wrong.count() < page.locator("#step-table tr").count() - 1
    wrong.last.locator(".block.written").first.press("Enter")
    assert f"\t{wrong.last.locator('a').inner_text()}\twritten" in page.inner_text("#block-history")
    healthy = [json.loads(line)["text"] for line in Path("healthy/outputs.jsonl").read_text().splitlines()]
    for row in page.locator(".texts tbody tr:has(mark)").all()[:3]:
        request, garbled, reference = row.locator("td").all_text_contents()
        assert garbled != reference == healthy[int(request.split()[0])]
    assert page.evaluate("document.getElementById('time').layout.paper_bgcolor") == "#1b202c"


@pytest.mark.slow
def test_nearly_all_is_not_shown_as_all(cli, visit):
    write(
        "t.csv", "arrival_s,input_len,output_len\n" + "".join(f"{n / 20},{9 if n else 9000},1\n" for n in range(25_000))
    )
    scenario = {
        "mode": "timing",
        "slo": {"ttft_ms": 500},
        "engine": {"max_model_len": 99},
        "workload": {"trace": "t.csv"},
    }
    assert "met by 99.996%" in cli(write("s.yaml", scenario), "--out", "run").out
    page = visit("run")
    assert page.inner_text("[data-figure=slo_met]") == "99.996" and "99.996%" in page.inner_text("#verdict")


@pytest.mark.parametrize(
    ("share", "percent", "figure"),
    [
        (1.0, "100.0%", "1"),
        (0.9999, "99.99%", "0.9999"),
        (0.5, "50.0%", "0.5"),
        (1e-4, "0.01%", "0.0001"),
        (0, "0.0%", "0"),
    ],
)
def test_shares(share, percent, figure):
    assert (words.percent(share), words.figure(share)) == (percent, figure)


@pytest.mark.slow
def test_a_run_that_rejects_everything_has_a_page(cli, visit):
    workload = {
        "requests": [{"input_len": 500, "output_len": 5}, {"input_len": 5, "output_len": 5, "abort_after_s": 0}]
    }
    cli(write("s.yaml", {"engine": {"max_model_len": 64}, "workload": workload}), "--out", "run")
    page = visit("run")
    assert "It was rejected" in page.inner_text("#life") and "1 of 2 aborted" in page.inner_text(".banner")


@pytest.mark.parametrize("flags", [("--show-step", "x"), ("--show-request", 99999), ("--show-request=-1",)])
def test_what_cannot_be_shown_is_refused(cli, flags):
    done = cli(*flags)
    assert done.status == 2 and "--show-" in done.err


def test_a_text_that_ends_early_is_marked_where_it_ends():
    assert failure.mark_first_difference("abc", "abcde") == [["abc", "", ""], ["abc", "d", "e"]]


def test_a_run_without_steps_has_no_largest_part_of_its_time(cli):
    done = cli(write("s.yaml", SHORT | {"engine": {"max_model_len": 16}}), "--out", "run")
    assert "NOTHING RAN" in done.out and "Time:" not in done.out
    assert "largest part of the time" not in Path("run/dashboard.html").read_text()


def test_the_next_command_works_for_a_folder_with_a_space(cli):
    done = cli(CONFIGS / "faults/slot_block_size_mismatch.yaml", "--out", "my run", "--no-dashboard")
    _, *words = shlex.split(re.search("Next: (.*)", done.out)[1])
    assert cli(*words).status == 0


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        ({}, None),
        ({"engine": {"tensor_parallel_size": 2, "enable_expert_parallel": True}}, "1 x TP2"),  # the model is dense
        (
            {"engine": {"pipeline_parallel_size": 2}, "cluster": {"replicas": 3, "router": "least_loaded"}},
            "3 x TP1 PP2, least_loaded router",
        ),
        (
            {"model": "Qwen3-30B-A3B", "engine": {"data_parallel_size": 2, "enable_expert_parallel": True}},
            "1 x TP1 DP2 EP2, round_robin router",
        ),
        (
            {"cluster": {"prefill_replicas": 1, "prefill": {"tensor_parallel_size": 2, "hardware": "a100"}}},
            "1 x TP2 prefill on a100 + 1 x TP1 decode on h100",
        ),
    ],
)
def test_the_report_and_the_page_name_the_layout_and_the_router(cli, keys, layout):
    done = cli(write("s.yaml", SHORT | keys), "--out", "run")
    assert done.status == 0
    for text in (done.out, Path("run/dashboard.html").read_text()):
        assert re.findall(r"Layout: (\d+ x [^.]*)\.", text) == ([layout] if layout else [])


@pytest.mark.parametrize(
    ("first", "second", "clock"),
    [
        ("2024-05-01 23:59:30.250", "2024-05-02 00:01:00", "23:59:30.250"),
        ("2024-05-01T09:00:00+08:00", "2024-05-01T09:01:30+08:00", "09:00:00.000"),
        ("5/13/2024 2:15:00 PM", "5/13/2024 2:17:00 PM", "14:15:00.000"),
        ("1714554000", "1714554090", "09:00:00.000"),
        ("0", "90", None),
    ],
)
def test_a_request_is_found_in_the_users_own_log(first, second, clock, visit):
    write("log.csv", f"arrival_time,input_len,output_len\n{second},100,4\n\n{first},9000,40\n")
    workload = {"trace": "log.csv"} | ({"time_unit": "s"} if first.isdigit() else {})
    page = visit(sim.run({"mode": "timing", "slo": {"ttft_ms": 200}, "workload": workload}).save("run"))
    shown = f" ({clock})" if clock else ""
    assert f"Sent at 0.000 s{shown}, with 9,000 tokens in and 40 out. It is line 4 of" in page.inner_text("#life")
    assert f"worst minute starts at 0 s{f' ({clock[:8]})' if clock else ''}, " in page.inner_text(".banner")
    if clock:
        page.fill("#request-search", clock[:5])
        assert listed(page) == [0]
        faster = sim.run({"mode": "timing", "workload": workload | {"time_scale": 0.5}}).save("faster")
        assert "Clock" not in visit(faster).inner_text("#request-table")


def test_misses_are_counted_by_prompt_length(burst, visit):
    table = visit(burst).locator("section", has_text="By prompt length")
    short, long = (row.split("\t") for row in table.locator("tbody tr").all_inner_texts())
    for cells, length in ((short, 300), (long, 3000)):
        own = [row for row in rows_of(burst) if row["input_len"] == str(length)]
        median = np.median([float(row["ttft_ms"]) for row in own])
        assert cells[:3] == [f"{length:,} to {length:,}", f"{len(own):,}", words.figure(float(median))]
        assert int(cells[-2]) == sum(row["meets_slo"] == "False" for row in own) > 0
