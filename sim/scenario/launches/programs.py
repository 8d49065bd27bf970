"""How each engine's server and images are named."""

import posixpath
import re

_MODULES = {
    "vllm": r"vllm[./]entrypoints[./][\w./]*(?:server|cli[./]main)(?:\.py)?|dynamo\.vllm|huggingfaceserver",
    "sglang": r"sglang(?:_router)?[./]launch_server(?:\.py)?|dynamo\.sglang",
    "trtllm": r"trtllm-serve|tensorrt_llm\.commands\.serve|dynamo\.trtllm",
    "fastdeploy": r"fastdeploy[./]entrypoints[./][\w./]*server(?:\.py)?",
}
_PROGRAM = re.compile("(?:.*/)?(?:" + "|".join(f"(?P<{name}>{module})" for name, module in _MODULES.items()) + ")")
_MENTION = re.compile("|".join([*_MODULES.values(), r"\b(?:vllm|sglang|fastdeploy)[\s\\]+serve\b"]))
_OTHER_TRTLLM_COMMANDS = ("disaggregated", "disaggregated_mpi_worker", "mm_embedding_serve", "embeddings")
_IMAGES = {
    "sglang": ("sglang",),
    "trtllm": ("trtllm", "tensorrt-llm", "tensorrtllm"),
    "fastdeploy": ("fastdeploy",),
    "vllm": ("vllm", "llm-d-cuda", "llm-d:", "huggingfaceserver"),
}
_HELPER_IMAGES = ("router", "gateway", "sidecar", "proxy", "exporter", "operator", "benchmark")


def program_at(words: list[str], index: int) -> tuple[str, list[str]] | None:
    """The engine whose server the word at `index` starts, and that server's arguments."""
    rest = words[index + 1 :]
    following = rest[0] if rest else ""
    name = posixpath.basename(words[index])
    if name in ("vllm", "sglang", "fastdeploy"):
        is_bare = index == 0 and following.startswith("--") and following not in ("--help", "--version")
        if following != "serve" and not is_bare:
            return None
    elif (module := _PROGRAM.fullmatch(words[index])) and following not in _OTHER_TRTLLM_COMMANDS:
        name = str(module.lastgroup)
    else:
        return None
    return name, rest[1:] if following == "serve" else rest


def mentions_program(text: str) -> bool:
    return bool(_MENTION.search(text))


def engine_of_image(image: str) -> str | None:
    name = "/".join(image.lower().split("/")[-2:])
    if any(helper in posixpath.basename(name).partition(":")[0] for helper in _HELPER_IMAGES):
        return None
    return next((engine for engine, marks in _IMAGES.items() if any(mark in name for mark in marks)), None)


def is_launch_line(text: str) -> bool:
    """Whether `text` is a command rather than the path of a file."""
    starts = r"(^|\s)--|\b(vllm|sglang|fastdeploy)\s+serve\b|\btrtllm-serve\s|\bpython[\d.]*\s+-m\s|\bdocker\s+run\s"
    return bool(re.search(starts, text))
