"""The bodies of requests, and the API's errors."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from sim.core import limits

MOST_CHOICES = 128
TokenIds = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**31)]], Field(min_length=1)]
Length = Annotated[int, Field(ge=1, le=limits.TOKENS)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(max_length=1024)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(BaseModel):
    """What both routes take. Other keys are allowed, as clients send many."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = 1
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    ignore_eos: bool | None = False
    priority: Annotated[int, Field(gt=-(10**18), lt=10**18)] = 0
    cache_salt: str | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def unmodelled(self) -> list[str]:
        """Keys that would change a real server's text."""
        given = {"top_p": self.top_p, **(self.model_extra or {})}
        return [name for name, neutral in _NEUTRAL.items() if given.get(name) and given[name] not in neutral]


_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("top_p", "repetition_penalty", "best_of"), (1,)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty", "logit_bias", "tools", "suffix"), ()),
    "top_k": (-1,),
    "response_format": ({"type": "text"},),
}


class Completion(Body):
    prompt: str | TokenIds | Annotated[list[str] | list[TokenIds], Field(min_length=1, max_length=MOST_CHOICES)]
    logprobs: TopLogprobs | None = None
    echo: bool | None = False

    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else list(self.prompt)


class Part(BaseModel):
    type: str
    text: str = ""


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None


class Chat(Body):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Length | None = None
    logprobs: bool | None = False
    top_logprobs: TopLogprobs | None = None

    def prompt(self) -> str:
        lines = []
        for message in self.messages:
            content = message.content or ""
            if not isinstance(content, str):
                if others := [part.type for part in content if part.type != "text"]:
                    raise ApiError(400, f"Content of type '{others[0][:40]}' is not served. Send text.", "messages")
                content = "\n".join(part.text for part in content)
            lines.append(f"{message.role}: {content}\n")
        return "".join(lines) + "assistant:"


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{param or 'The body'}: {first['msg']}.", param) from None
