"""The built-in vLLM scheduler beside the real class, step by step.

`python tests/vllm_differential.py 1000` runs that many scenarios each way, and prints where any differ.
A second number is the pipeline's stages.
"""

import random
import sys
from itertools import zip_longest

from random_scenarios import random_workload

from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.scenario.loading import from_mapping

CLASSES = {False: "vllm.v1.core.sched.scheduler:Scheduler", True: "vllm.v1.core.sched.async_scheduler:AsyncScheduler"}


class Batches(list):
    def on_step(self, step):
        batch = step.batch
        chunks = sorted((c.request, c.start, c.rows, c.draft_rows) for c in batch.prefills + batch.decodes)
        self.append((chunks, sorted(batch.preempted), sorted(image.digest for image in batch.images)))


def random_scenario(seed, asynchronous):
    """Any settings with which vLLM starts."""
    rng = random.Random(seed)
    workload = random_workload(rng, size=rng.choice([1, 2]))
    k, block_size = rng.choice([0, 0, 1, 2, 3]), rng.choice([4, 8, 16, 16])
    length = max(request["input_len"] + request["output_len"] for request in workload["requests"])
    length += rng.choice([0, 0, 1, 30])
    tightest = max(-(-length // block_size) + 1, -(-(length + 2 * k) // block_size))
    budget = rng.choice([16, 17, 32, 64, 512])
    largest_image = max(size for request in workload["requests"] for size in request.get("image_tokens", [0]))
    engine = {
        "scheduler": "vllm",
        "block_size": block_size,
        "max_model_len": length,
        "max_num_seqs": rng.choice([1, 2, 4, 16, 16]),
        "max_num_batched_tokens": budget,
        "long_prefill_token_threshold": rng.choice([0, 0, 8, 24]),
        "disable_chunked_mm_input": rng.random() < 0.1 and largest_image <= budget,
        "encoder_cache_size": rng.choice([None, 24]),
        "enable_prefix_caching": rng.random() < 0.8,
        "num_gpu_blocks_override": rng.choice([tightest, tightest + 1, 2 * tightest, 4 * tightest]),
        "async_scheduling": asynchronous,
        "scheduling_policy": rng.choice(["fcfs", "fcfs", "priority"]),
        "speculative_config": {"method": rng.choice(["mtp", "mtp", "ngram"]), "num_speculative_tokens": k},
    }
    return {"mode": "timing", "seed": seed, "model": "Qwen2.5-VL-7B-Instruct", "engine": engine, "workload": workload}


def batches_of(scenario, **engine):
    run = Simulation(resolve(from_mapping(scenario | {"engine": scenario["engine"] | engine})), stepwise=True)
    batches = Batches()
    run.engines[0].replica.parts.observers.append(batches)
    return batches, run.run().findings


def first_difference(seed, asynchronous, stages=1):
    """None, or the step, our batch, vLLM's batch, and what the checks found in vLLM's run."""
    scenario = random_scenario(seed, asynchronous)
    scenario["engine"]["pipeline_parallel_size"] = stages
    ours, _ = batches_of(scenario)
    theirs, findings = batches_of(scenario, scheduler_cls=CLASSES[asynchronous])
    for step, (our, their) in enumerate(zip_longest(ours, theirs)):
        if our != their:
            return step, our, their, [finding.check for finding in findings[:1]]
    return None


if __name__ == "__main__":
    runs, *stages = map(int, sys.argv[1:])
    for asynchronous in CLASSES:
        different = {seed: found for seed in range(runs) if (found := first_difference(seed, asynchronous, *stages))}
        for seed, found in different.items():
            print(seed, *found)
        print(f"{'asynchronous' if asynchronous else 'synchronous'}: {runs - len(different)} of {runs} are equal")
