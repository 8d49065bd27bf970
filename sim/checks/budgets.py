"""The limits that every batch must keep to."""

from collections.abc import Callable, Iterator

from sim.core.records import Batch, images_in
from sim.core.settings import EngineSettings
from sim.core.violations import Violation
from sim.workload.spec import RequestSpec


def over_limits(
    settings: EngineSettings, batch: Batch, running: int, spec_of: Callable[[int], RequestSpec]
) -> Iterator[Violation]:
    charged = 0 if settings.rules == "sglang" else sum(chunk.rows for chunk in batch.decodes)  # it limits only prefills
    charged += sum(chunk.rows for chunk in batch.prefills)
    if batch.prefills and settings.rules == "fastdeploy":  # its last chunk may run on to its image's end
        last = batch.prefills[-1]
        images = spec_of(last.request).images
        charged -= sum(min(image.tokens, last.rows) - 1 for image in images if image.end == last.start + last.rows)
    with_images = sum(bool(images_in(spec_of(c.request).images, c.start, c.rows)) for c in batch.prefills)
    for name, used, limit in (
        ("tokens", charged, settings.max_num_batched_tokens),
        ("running requests", running, settings.max_num_seqs),
        ("prefills", len(batch.prefills), settings.max_prefills_per_step),
        ("image prefills", with_images, settings.max_mm_prefills_per_step),
    ):
        if used > limit:
            yield Violation("budget", None, f"the step has {used} {name}, over the limit of {limit}")

    owners: dict[int, int] = {}
    for chunk in batch.prefills + batch.decodes:
        if not 0 <= chunk.slot < settings.max_num_seqs:
            message = f"it has batch slot {chunk.slot}, and there are {settings.max_num_seqs}"
            yield Violation("batch_slot", chunk.request, message)
        elif (other := owners.setdefault(chunk.slot, chunk.request)) != chunk.request:
            message = f"requests {other} and {chunk.request} both have batch slot {chunk.slot}"
            yield Violation("batch_slot", chunk.request, message)


def cut_images(settings: EngineSettings, batch: Batch, spec_of: Callable[[int], RequestSpec]) -> Iterator[Violation]:
    """With `disable_chunked_mm_input`, no chunk ends inside an image, unless no chunk could hold that image."""
    if not settings.disable_chunked_mm_input or settings.rules != "vllm":
        return
    largest_chunk = min(settings.max_num_batched_tokens, settings.long_prefill_token_threshold)
    for chunk in batch.prefills:
        end = chunk.start + chunk.rows - chunk.draft_rows
        for image in spec_of(chunk.request).images:
            could_fit = image.tokens + settings.draft_model <= largest_chunk  # a draft model reads one token ahead
            if could_fit and image.start < end < image.end:
                message = (
                    f"its chunk ends after {end - image.start} of the {image.tokens} tokens of the image at position "
                    f"{image.start}, although disable_chunked_mm_input is set and a chunk may have {largest_chunk}"
                )
                yield Violation("image_cut", chunk.request, message)
