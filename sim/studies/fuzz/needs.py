"""What a scheduler or a scenario must have, before a run can reach a situation."""

from sim.studies.fuzz.situations import Situation as S

_BY_NEED = {
    "asynchronous scheduling": (S.TWO_IN_FLIGHT, S.PREEMPTED_IN_FLIGHT),
    "prefix caching": (S.PREFIX_HIT, S.WHOLE_PROMPT_HIT, S.SHARED_BLOCK, S.RESUMED_FROM_CACHE),
    "a scheduler that caches blocks before their step has run": (S.HIT_IN_SAME_STEP,),
    "a scheduler that caches the blocks of outputs": (S.OUTPUT_HIT,),
    "a scheduler that reads priorities": (S.OVERTAKEN,),
    "a scheduler that may preempt a request other than the last": (S.VICTIM_ALREADY_SCHEDULED,),
    "speculation": (S.DRAFTS_ACCEPTED, S.DRAFTS_REJECTED, S.DRAFTS_CUT, S.DRAFTS_PAST_END),
    "images": (S.IMAGE_CUT, S.IMAGES_TOGETHER, S.IMAGE_REUSED, S.IMAGE_EVICTED, S.IMAGE_PREEMPTED),
    "a CPU tier, under the built-in scheduler": (S.HOST_STORE, S.HOST_LOAD, S.ABORTED_LOADING),
    "prefill replicas, under the built-in scheduler": (S.KV_TRANSFER, S.ABORTED_TRANSFER),
    "a scheduler with abort": (S.ABORTED_WAITING, S.ABORTED_PREFILL, S.ABORTED_DECODER),
    "asynchronous scheduling, and a scheduler with abort": (S.ABORTED_IN_FLIGHT,),
    "requests with their own temperatures": (S.MIXED_TEMPERATURES,),
    "the hybrid model": (S.PAST_WINDOW,),
    "the hybrid model, and prefix caching": (S.STATE_FROM_CACHE,),
}
NEEDS = {situation.value: need for need, situations in _BY_NEED.items() for situation in situations}
