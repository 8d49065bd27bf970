"""Each engine's own rules, on the smallest input that shows them. vLLM's are held against the real class too."""

from bench import Bench

from sim.core.records import Image, Request


def vllm(specs, **keys):
    return Bench(specs, scheduler="vllm", **keys)


def test_vllm_keeps_a_null_block():
    assert vllm([(8, 2)] * 2, blocks=2).step() == ([(0, 0, 8)], [])
    assert len(vllm([(8, 2)] * 2, blocks=3).step()[0]) == 2


def test_vllm_hits_blocks_that_the_same_step_computes():
    assert vllm([(17, 2, 16)] * 2).step()[0] == [(0, 0, 17), (1, 16, 1)]
    assert Bench([(17, 2, 16)] * 2).step()[0] == [(0, 0, 17), (1, 0, 17)]


def test_vllm_lifts_the_threshold_for_a_lone_request():
    assert vllm([(32, 2)], long_prefill_token_threshold=16).step()[0] == [(0, 0, 32)]


def test_a_vllm_decoder_holds_slots_for_two_drafts():
    bench = vllm([(14, 9)], k=1)
    assert [(bench.step(), bench.held)[1] for _ in range(2)] == [1, 2]


def test_vllm_pads_a_one_token_admission_beside_decoders():
    bench = vllm([(8, 9)], k=2)
    bench.step()
    bench.scheduler.add(Request(1, 0, 1, 5))
    assert bench.step() == ([(1, 0, 3)], [0])


def test_only_vllm_keeps_duplicate_blocks():
    def held(scheduler):
        bench = Bench([(16, 9, 16)] * 2, scheduler=scheduler, enc_dec_block_num=1)
        bench.step(), bench.step()
        return bench.held

    assert (held("vllm"), held("fastdeploy")) == (4, 3)


def test_vllm_clips_drafts_at_max_model_len():
    bench = vllm([(12, 4)], k=3, max_model_len=16)
    bench.step(), bench.step()
    assert bench.batch.decodes[0].rows == 3


def test_vllm_admits_past_a_request_that_waits_for_the_encoder():
    images = [(41, 2, 0, (), 0, (Image(0, 40, 4, name),)) for name in (1, 2)]
    bench = vllm([*images, (5, 2)], encoder_cache_size=200)
    assert bench.step()[0] == [(0, 0, 41), (2, 0, 5)]


def test_an_unchunked_image_over_the_threshold_waits_until_nothing_else_can_run():
    image = (25, 2, 0, (), 0, (Image(0, 24, 4, 1),))
    keys = {"long_prefill_token_threshold": 8, "disable_chunked_mm_input": True}
    bench = vllm([image, (4, 2)], **keys)
    assert [bench.step()[0] for _ in range(3)] == [[(1, 0, 4)], [], [(0, 0, 25)]]
    assert vllm([image, image], **keys).step()[0] == [(0, 0, 8), (1, 0, 8)]  # vLLM would wait for ever


def test_fastdeploy_multiplies_its_threshold_with_speculation():
    def held(k):
        bench = Bench([(20, 9)], k=k, block_size=64, prealloc_dec_block_slot_num_threshold=40)
        bench.step(), bench.step()
        return bench.held

    assert held(0) == 1  # 44 slots are left
    assert held(1) == 2 and held(2) == 4  # with the spare block 108 are, which is over 80 and under 120


def test_fastdeploy_keeps_a_reserve_after_a_preemption():
    bench = Bench([(30, 50), (30, 60), (30, 60)], blocks=10, max_num_batched_tokens=99, enable_prefix_caching=False)
    bench.step()
    assert bench.step() == ([], [0, 1]) and bench.batch.preempted == (2,)
    assert bench.held == 8  # so the two blocks that request 2 needs are free
    assert bench.step() == ([], [0, 1])


def test_fastdeploy_caches_output_blocks_unless_told_not_to():
    def hit(**keys):
        bench = Bench([], **keys)
        question, answer = (1, 20), (2, 45)
        bench.scheduler.add(Request(0, 0, 20, 45, content=(question, answer)))
        for _ in range(45):
            bench.step()
        bench.scheduler.add(Request(1, 0, 75, 1, content=(question, answer, (3, 10))))
        return bench.step()[0][0][1]

    assert (hit(), hit(enable_output_caching=False)) == (64, 16)


def test_sglang_pauses_its_decoders_for_a_prefill():
    bench = Bench([(10, 9)], scheduler="sglang")
    bench.step()
    bench.scheduler.add(Request(1, 0, 100, 9))
    assert [bench.step() for _ in range(3)] == [([(1, 0, 64)], []), ([(1, 64, 36)], []), ([], [0, 1])]


def test_sglang_keeps_room_for_the_output_to_come():
    def admitted(output):
        return len(Bench([(16, output)] * 3, blocks=20, scheduler="sglang").step()[0])

    assert (admitted(16), admitted(120), admitted(200)) == (3, 2, 1)


def test_sglang_retracts_the_least_advanced_request():
    bench = Bench([(1, 150)], blocks=18, scheduler="sglang")
    bench.step()
    bench.scheduler.add(Request(1, 0, 1, 150))
    while not bench.batch.preempted:
        bench.step()
    assert bench.batch.preempted == (1,)


def test_trtllm_admits_only_what_can_run_to_its_end():
    assert len(Bench([(16, 49)] * 3, blocks=11, scheduler="trtllm").step()[0]) == 2  # four blocks each
    assert len(Bench([(16, 49)] * 3, blocks=12, scheduler="trtllm").step()[0]) == 3


def test_trtllm_cuts_a_prompt_only_with_chunked_prefill_and_at_a_block():
    def chunks(chunked):
        return Bench([(20, 2), (60, 2)], scheduler="trtllm", enable_chunked_prefill=chunked).step()[0]

    assert chunks(False) == [(0, 0, 20)]
    assert chunks(True) == [(0, 0, 20), (1, 0, 32)]
