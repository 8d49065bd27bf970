"""What a request's prefix keys are made from."""

from sim.core.records import Segment
from sim.workload.spec import ContentKind, RequestSpec, content_id, text_segments


def prompt_content(spec: RequestSpec) -> list[Segment]:
    """The prompt as segments, with the text cut around its images. An image's id comes from its digest."""
    if not spec.images:
        return text_segments(spec)
    text = text_segments(spec)[::-1]  # a stack, with the next segment on top
    segments = []
    position = 0
    for image in spec.images:
        while position < image.start:
            name, length = text.pop()
            if (rest := position + length - image.start) > 0:
                text.append((name, rest))
                length -= rest
            segments.append((name, length))
            position += length
        segments.append((content_id(ContentKind.IMAGE, image.digest), image.tokens))
        position = image.end
    return segments + text[::-1]
