"""`serve` in timing mode: the streams and tokens that it holds, and what a client measures against `run`.

python benchmarks/serve.py
"""

import asyncio
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import sim

STREAMS, ROUNDS, INPUT_LEN, OUTPUT_LEN = 256, 2, 128, 500
ENGINE = {"scheduler": "vllm", "max_num_seqs": STREAMS}


async def request(port: int, number: int) -> tuple[float, float]:
    """TTFT and TPOT in ms. It reads raw bytes, so that the client takes little of the two cores."""
    body = json.dumps({"prompt": [number] * INPUT_LEN, "max_tokens": OUTPUT_LEN, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write((head + body).encode())
    await reader.readuntil(b"data:")
    first = time.perf_counter()
    assert (await reader.read()).count(b"data:") == OUTPUT_LEN
    writer.close()
    return 1e3 * (first - start), 1e3 * (time.perf_counter() - first) / (OUTPUT_LEN - 1)


async def closed_loop(port: int) -> list[tuple[float, float]]:
    async def client(number: int) -> list[tuple[float, float]]:
        return [await request(port, number * ROUNDS + turn) for turn in range(ROUNDS)]

    return [times for own in await asyncio.gather(*map(client, range(STREAMS))) for times in own]


def main(folder: Path) -> None:
    (folder / "s.json").write_text(json.dumps({"mode": "timing", "engine": ENGINE}))
    command = [sys.executable, "-m", "sim", "serve", "s.json", "--port", "0", "--no-dashboard"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        port = int(re.search(r"127\.0\.0\.1:(\d+)", server.stdout.readline())[1])
        start = time.perf_counter()
        times = asyncio.run(closed_loop(port))
        seconds = time.perf_counter() - start
        server.send_signal(signal.SIGINT)
        server.communicate()
    workload = {"num_prompts": len(times), "max_concurrency": STREAMS, "input_len": INPUT_LEN, "output_len": OUTPUT_LEN}
    predicted = sim.run(folder / "s.json", {"workload": workload}).summary
    tokens_per_s = len(times) * OUTPUT_LEN / seconds
    print(f"{STREAMS} streams: {tokens_per_s:,.0f} tokens/s, of {predicted['output_throughput']:,.0f}")
    for name, measured in zip(("mean_ttft_ms", "mean_tpot_ms"), zip(*times)):
        print(f"{name}: {fmean(measured):.1f}, which is {fmean(measured) / predicted[name]:.2f} times the run's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
