"""Schedules worked by hand, on a scheduler with no SimPy environment."""

import pytest
from bench import Bench

from sim.core.records import Image, Request
from sim.workload.spec import image_grid, output_segment


def test_fastdeploy_takes_in_three_arrivals_at_a_time_while_prefills_run():
    bench = Bench([(30, 9)] * 5)
    assert bench.step() == ([(0, 0, 30), (1, 0, 30), (2, 0, 4)], [])
    assert bench.step() == ([(2, 4, 26), (3, 0, 30), (4, 0, 6)], [0, 1])
    assert len(Bench([(5, 9)] * 5).step()[0]) == 3


@pytest.mark.parametrize("scheduler", ["fastdeploy", "vllm"])
def test_a_decoder_is_charged_its_drafts(scheduler):
    bench = Bench([(64, 9), (200, 9)], k=3, scheduler=scheduler)
    bench.step()
    assert bench.step() == ([(1, 0, 60)], [0])


def test_fastdeploy_adds_two_blocks_when_twelve_slots_are_left():
    bench = Bench([(18, 40)])
    held = [(bench.step(), bench.scheduler.usage().blocks)[1] for _ in range(5)]
    assert held == [2, 2, 2, 4, 4]  # the third decode starts with 20 of 32 slots used


def test_the_last_request_is_preempted_and_recomputes_its_output():
    bench = Bench([(15, 4), (15, 4)], blocks=4, scheduler="vllm", enable_prefix_caching=False)
    bench.step()
    assert bench.step() == ([], [0, 1])
    assert bench.step() == ([], [0]) and bench.batch.preempted == (1,)
    bench.step()
    assert bench.step() == ([(1, 0, 17)], [])


def test_a_preempted_request_hits_its_own_blocks():
    bench = Bench([(15, 4), (31, 4)], blocks=5, scheduler="vllm")
    assert [bench.step() for _ in range(5)][-1] == ([(1, 32, 1)], [])


def test_vllm_admits_only_a_prompt_that_fits_whole():
    for scheduler, admitted in (("vllm", 1), ("fastdeploy", 2)):
        assert len(Bench([(32, 9), (100, 9)], blocks=8, scheduler=scheduler).step()[0]) == admitted


def test_long_prefill_threshold_shares_the_budget():
    assert Bench([(99, 1)] * 3, scheduler="vllm", long_prefill_token_threshold=25).step()[0] == [
        (0, 0, 25),
        (1, 0, 25),
        (2, 0, 14),
    ]


def test_prefix_hits():
    def hit(prompt, shared, **keys):
        bench = Bench([(prompt, 1, shared)] * 2, max_num_seqs=1, max_num_batched_tokens=99, **keys)
        bench.step()
        return bench.step()[0][0][1]

    assert hit(60, 48) == 48
    assert hit(48, 48) == 32  # a complete hit recomputes the last block
    assert (hit(60, 48, k=1), hit(60, 49, k=1)) == (32, 48)  # the draft needs the following token to match
    assert hit(60, 49, k=1, scheduler="vllm") == 48
    assert hit(60, 48, enable_prefix_caching=False) == 0


def test_a_later_prompt_hits_the_blocks_of_an_earlier_output():
    bench = Bench([])
    question, answer = (1, 20), output_segment(0, 45)
    bench.scheduler.add(Request(0, 0, 20, 45, content=(question, answer)))
    for _ in range(45):
        bench.step()
    bench.scheduler.add(Request(1, 0, 75, 1, content=(question, answer, (2, 10))))
    assert bench.step() == ([(1, 64, 11)], [])


def test_priority_orders_the_queue_and_picks_the_victim():
    bench = Bench([], blocks=4, scheduler="vllm", policy="priority", max_num_seqs=2)
    bench.scheduler.add(Request(0, 0, 15, 9, priority=5))
    bench.step()
    for index, priority in ((1, 3), (2, 1)):
        bench.scheduler.add(Request(index, 1, 16, 9, priority))
    assert bench.step() == ([(2, 0, 16)], [0])
    assert bench.step() == ([], [2]) and bench.batch.preempted == (0,)  # after it was served in this pass


def test_eviction_takes_the_least_recently_used_leaf():
    def spec(*ids):
        return 16 * len(ids) + 1, 1, 0, ids, 16

    bench = Bench([spec(1, 2), spec(3, 4), spec(5), spec(1, 2), spec(3, 4)], blocks=5, max_num_seqs=1)
    # Request 2 evicts block "2" alone. Request 3 needs two blocks, and takes the free one and "4".
    assert [bench.step()[0][0][1] for _ in range(5)] == [0, 0, 0, 16, 16]


def test_a_chunk_that_meets_an_image():
    def chunks(start, tokens, **keys):
        bench = Bench([(160, 1, 0, (), 0, (Image(start, tokens, 4, 0),))], **keys)
        return [bench.step()[0][0][2] for _ in range(2)]

    assert chunks(60, 20) == [80, 64]
    assert chunks(44, 20) == chunks(64, 20) == [64, 64]
    assert chunks(64, 70) == [64, 70]
    assert chunks(60, 20, scheduler="vllm") == [64, 64]
    assert chunks(60, 20, scheduler="vllm", disable_chunked_mm_input=True) == [60, 64]


def test_a_repeated_image_is_encoded_once_and_image_prefills_are_limited():
    specs = [(12, 1, 0, (), 0, (Image(0, 8, 4, name),)) for name in (7, 7, 8)]
    bench = Bench(specs)
    assert len(bench.step()[0]) == 3 and [image.name for image in bench.batch.images] == [7, 8]
    assert len(Bench([(12, 1), *specs], max_mm_prefills_per_step=1).step()[0]) == 2


def test_pixels_become_cells():
    assert [image_grid(size)[0] for size in ("1024x1024", "1280x720", "10x10")] == [1369, 1196, 4]
    assert 6000 < image_grid("9000x6000")[0] <= 6177
