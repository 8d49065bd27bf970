"""Pages in headless Chromium, with the network off."""

import json
from pathlib import Path

import pytest
from conftest import CONFIGS, write

HOSTILE = "<img src=x onerror=alert(1)>"


def test_a_failed_run(cli, visit):
    summary = cli(CONFIGS / "faults/missing_qkv_offset.yaml", "--set", "slo.ttft_ms=30", "--out", "run", "--json").json
    page = visit("run")
    assert page.inner_text("#verdict").startswith("FAILED") and page.locator("mark").count()
    for key in ("completed", "output_throughput", "p99_ttft_ms", "spec_decode_acceptance_rate"):
        assert float(page.inner_text(f"[data-figure={key}]").replace(",", "")) == pytest.approx(summary[key], rel=1e-3)
    page.locator("#findings a").last.click()
    assert page.inner_text("#step-title").startswith(f"Step {summary['correctness']['findings'][-1]['step']} ")
    area = page.locator("#time .nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(x := box["x"] + 0.85 * box["width"], y := box["y"] + box["height"] / 2)
    page.wait_for_selector("#time .hovertext")
    page.mouse.click(x, y)
    page.wait_for_function(f"Number(document.getElementById('step-number').value) > {summary['steps'] // 2}")
    page.mouse.move(box["x"] + 0.2 * box["width"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.4 * box["width"], y, steps=4)
    page.mouse.up()
    page.wait_for_function(f"document.getElementById('time').layout.xaxis.range[1] < {summary['duration'] / 2}")
    assert page.evaluate("[...new Set(document.getElementById('time')._fullData.map(trace => trace.xaxis))]") == ["x"]


def test_the_inspector_marks_accesses_out_of_range(cli, visit):
    cli(CONFIGS / "faults/stale_draft_cache.yaml", "--out", "run")
    blocks = visit("run").locator(".block.outside").all_inner_texts()
    record = json.loads(Path("run/record.json").read_text())
    step = record["steps"][record["blame"]["step"]]
    read = [record["block_tables"][table][: -(-(start + rows) // 16)] for _, _, start, rows, table in step["pieces"]]
    assert blocks and sorted(map(int, blocks)) == sorted(block for table in read for block in table if block >= 24)


@pytest.mark.slow
def test_the_whole_azure_trace_is_small_and_keeps_its_peaks(cli, visit, data):
    summary = cli(
        write("s.yaml", ""),
        "--set",
        "mode=timing",
        "--set",
        "engine.max_num_seqs=64",
        "--set",
        f"workload.trace={data}/traces/azure_conv.csv",
        "--out",
        "run",
        "--json",
    ).json
    page = visit("run")
    assert Path("run/dashboard.html").stat().st_size < 8e6 and "Thinned" in page.inner_text("main")
    peak = page.evaluate("""() => { const plot = document.getElementById('time');
        const kv = plot.data.find(t => plot.layout['yaxis' + t.yaxis.slice(1)].title.text.startsWith('KV'));
        return Math.max(...kv.y); }""")
    assert peak == pytest.approx(100 * summary["peak_used_blocks"] / summary["num_gpu_blocks"], abs=1e-3)
    assert not page.locator("#positions, #errors").count()


def test_a_sweep(cli, visit):
    done = cli("sweep", CONFIGS / "budget.yaml", "--set", "workload.num_prompts=40", "--out", "out", "--json")
    page, first = visit("out"), done.json["points"][0]
    page.select_option("[aria-label='Heat map']", "Mean TPOT (ms)")
    assert page.evaluate("document.getElementById('heat').data[0].z[0][0]") == first["mean"]["mean_tpot_ms"]
    page.locator("#lines").scroll_into_view_if_needed()
    page.locator("#lines .point").first.hover(force=True)
    page.wait_for_selector("#lines .hovertext")
    page.locator("#lines .point").first.click(force=True)
    command = page.wait_for_selector("#lines + .command").inner_text()
    stored = {row["run"]: row["summary"] for row in map(json.loads, Path("out/runs.jsonl").read_text().splitlines())}
    assert cli(*command.split()[1:], "--json").json == stored[0]
    table = page.locator("table").last
    table.get_by_text("Mean TPOT (ms)").click()
    place = [text.strip(" ▲▼") for text in table.locator("th").all_inner_texts()].index("Mean TPOT (ms)") + 1
    column = [float(text) for text in table.locator(f"td:nth-child({place})").all_inner_texts()]
    assert column == sorted(column)


def test_users_text_stays_text(cli, visit):
    write(f"{HOSTILE}.yaml", {"memory_gb": 80, "bandwidth_gb_s": 2000, "tflops": 300})
    write("s.yaml", {"hardware": f"{HOSTILE}.yaml", "workload": {"num_prompts": 2}, "cluster": {"replicas": 2}})
    cli("s.yaml", "--out", HOSTILE)
    write(
        f"{HOSTILE}/outputs.jsonl",
        "".join(json.dumps({"request": n, "text": f"</script>{HOSTILE}"}) + "\n" for n in (0, 1)),
    )
    cli("s.yaml", "--set", "engine.max_num_seqs=1", "--out", "other")
    cli("sweep", "s.yaml", "--set", f"sweep.grid.hardware=[h100, '{HOSTILE}.yaml']", "--out", "sweep")
    assert cli("dashboard", HOSTILE).status == cli("dashboard", HOSTILE, "other", "--out", "both").status == 0
    texts = [visit(folder).inner_text("main") for folder in (HOSTILE, "both", "sweep")]
    assert all(HOSTILE in text for text in texts) and "engine.max_num_seqs" in texts[1]


@pytest.mark.parametrize("name", ["stale_draft_cache", "missing_qkv_offset", "one_prefill_per_step"])
def test_incidents(cli, visit, name):
    cli("incident", name, "--set", "workload.num_prompts=10", "--set", "workload.output_len=24", "--out", "out")
    assert visit("out").locator("#story .point, mark").count() > 3


def test_an_incident_of_the_scheduler(cli, visit):
    cli("incident", "priority_preemption_stale_cache", "--out", "out")
    assert "resumes at position 144" in visit("out").inner_text("main")
