"""Runs OpenAI's and Anthropic's own Python clients against a real `dipper serve` on loopback.

    pip install openai==3.76.1 anthropic==2.25.0
    python tools/check_clients.py target/release/dipper

The model is the tiny Kimi K3 of the fixtures. Its words are noise, so calls and JSON come only because they are
enforced. The clients check every reply and event against their own types.
"""

import base64
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import anthropic
import openai
import pydantic

MODEL = Path(__file__).resolve().parent.parent / "fixtures/text/k3"
VIDEO = MODEL.parent.parent / "video"
KEY = "not-a-secret"
CONTEXT = 2048
QUESTION: Any = [{"role": "user", "content": "Oslo or Bergen?"}]
CITIES = ["Oslo", "Bergen"]
SCHEMA: Any = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": CITIES}},
    "required": ["city"],
    "additionalProperties": False,
}
GREEDY: Any = {"model": "any", "extra_body": {"temperature": 0}}


class Pick(pydantic.BaseModel):
    city: Literal["Oslo", "Bergen"]


@contextlib.contextmanager
def serve(binary: str) -> Iterator[str]:
    """Gives the address of a running server, which must then stop cleanly."""
    flags = f"--json --port 0 --device cpu --threads 1 --precision exact --context {CONTEXT} --parallel 1 --queue 1"
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"HF_HOME": home, "HF_HUB_OFFLINE": "1", "DIPPER_API_KEY": KEY}
        command = [binary, "serve", str(MODEL), "--no-cache", *flags.split()]
        command += ["--video-model", str(VIDEO / "tiny"), "--video-dir", f"{home}/clips"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log) as server:
            try:
                assert server.stdout
                yield json.loads(server.stdout.readline())["url"]
                server.terminate()
                assert server.wait(20) == 0
            except BaseException:
                server.kill()
                log.seek(0)
                print(log.read(), file=sys.stderr)
                raise


@contextlib.contextmanager
def raises(kind: type[Exception], words: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def check_chat(client: openai.OpenAI) -> None:
    chat = client.chat.completions
    whole = chat.create(messages=QUESTION, max_tokens=8, **GREEDY)
    reasoning = whole.choices[0].message.to_dict()["reasoning_content"]
    chunks = list(
        chat.create(messages=QUESTION, max_tokens=8, stream=True, stream_options={"include_usage": True}, **GREEDY)
    )
    assert reasoning == "".join(chunk.choices[0].delta.to_dict().get("reasoning_content", "") for chunk in chunks[:-1])
    usage = chunks[-1].usage
    assert not chunks[-1].choices and usage.total_tokens == whole.usage.total_tokens
    assert usage.prompt_tokens_details.cached_tokens > 0

    plain = {"reasoning_effort": "none", "max_tokens": 300, **GREEDY}
    parsed = chat.parse(messages=QUESTION, response_format=Pick, logprobs=True, top_logprobs=2, **plain).choices[0]
    assert parsed.message.parsed and parsed.logprobs and parsed.logprobs.content
    assert "".join(entry.token for entry in parsed.logprobs.content) == parsed.message.content

    tools = [openai.pydantic_function_tool(Pick)]
    with chat.stream(
        messages=QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False, **plain
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls or []
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Pick)
    history: Any = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    assert chat.create(messages=history, tools=tools, max_tokens=2, **GREEDY).usage.completion_tokens > 0


def check_completions(client: openai.OpenAI) -> None:
    whole = client.completions.create(prompt="1 2 3", logprobs=1, **GREEDY).choices[0]
    chunks = client.completions.create(prompt="1 2 3", stream=True, **GREEDY)
    assert whole.text == "".join(chunk.choices[0].text for chunk in chunks) != ""
    assert all(value <= 0 for value in whole.logprobs.token_logprobs)


def check_responses(client: openai.OpenAI) -> None:
    responses = client.responses
    whole = responses.create(input=QUESTION, max_output_tokens=8, **GREEDY)
    events = list(responses.create(input=QUESTION, max_output_tokens=8, stream=True, **GREEDY))
    deltas = [event.delta for event in events if event.type == "response.reasoning_text.delta"]
    assert whole.status == "incomplete" and whole.output[0].content[0].text == "".join(deltas)
    assert responses.input_tokens.count(model="any", input=QUESTION).input_tokens == whole.usage.input_tokens

    plain = {"reasoning": {"effort": "none"}, "max_output_tokens": 300, **GREEDY}
    with responses.stream(input=QUESTION, text_format=Pick, **plain) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pick)

    tools: Any = [{"type": "web_search"}, {"type": "function", "name": "pick", "parameters": SCHEMA, "strict": True}]
    named: Any = {"type": "function", "name": "pick"}
    with responses.stream(input=QUESTION, tools=tools, tool_choice=named, parallel_tool_calls=False, **plain) as calls:
        output = calls.get_final_response().output
    call = output[-1]
    assert call.type == "function_call" and json.loads(call.arguments)["city"] in CITIES
    history: Any = [*QUESTION, *output, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}]
    assert responses.create(input=history, tools=tools, max_output_tokens=2, **GREEDY).usage.output_tokens > 0


def check_messages(client: anthropic.Anthropic) -> None:
    messages = client.messages
    thinking: Any = {"type": "adaptive"}
    whole = messages.create(messages=QUESTION, max_tokens=8, thinking=thinking, **GREEDY)
    with messages.stream(messages=QUESTION, max_tokens=8, thinking=thinking, **GREEDY) as stream:
        streamed = stream.get_final_message()
    assert whole.content[0].type == "thinking" and whole.content[0].to_dict() == streamed.content[0].to_dict()
    assert whole.stop_reason == streamed.stop_reason == "max_tokens" and streamed.usage.cache_read_input_tokens
    count = messages.count_tokens(model="any", messages=QUESTION, thinking=thinking).input_tokens
    assert count == streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens

    assert isinstance(
        messages.parse(messages=QUESTION, max_tokens=300, output_format=Pick, **GREEDY).parsed_output, Pick
    )

    tools: Any = [{"name": "pick", "input_schema": SCHEMA}]
    named: Any = {"type": "tool", "name": "pick", "disable_parallel_tool_use": True}
    with messages.stream(messages=QUESTION, max_tokens=300, tools=tools, tool_choice=named, **GREEDY) as stream:
        turn = stream.get_final_message()
    call = turn.content[-1]
    assert turn.stop_reason == "tool_use" and call.type == "tool_use" and call.input["city"] in CITIES
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
    history: Any = [*QUESTION, {"role": "assistant", "content": turn.content}, {"role": "user", "content": [result]}]
    assert messages.create(messages=history, max_tokens=2, tools=tools, **GREEDY).usage.output_tokens > 0


def check_videos(client: openai.OpenAI) -> None:
    videos, picture = client.videos, VIDEO / "golden/inputs/first_64x32.png"
    small: Any = {"prompt": "A heron", "model": "sora-2", "size": "64x32", "seconds": "0.9"}

    def make(more: dict[str, Any], **arguments: Any) -> openai.types.Video:
        return videos.create_and_poll(poll_interval_ms=20, extra_body={"steps": 1, **more}, **small, **arguments)

    # Despite its types, the library takes only a file as the argument `input_reference`.
    uri = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    jobs = [make({}, input_reference=picture), make({"input_reference": {"image_url": uri}}), make({})]
    assert all((job.status, job.progress, job.size, job.seconds) == ("completed", 100, "64x32", "0.92") for job in jobs)
    openai.types.Video.model_validate(jobs[0].to_dict() | {"size": "1280x720"})
    uploaded, inlined, plain = (videos.download_content(job.id).content for job in jobs)
    assert uploaded[4:8] == b"ftyp" and uploaded == inlined != plain

    assert [job.id for job in videos.list(limit=1, order="asc")] == [job.id for job in jobs]
    assert videos.delete(jobs[0].id).deleted
    with raises(openai.NotFoundError, "no video"):
        videos.retrieve(jobs[0].id)
    with raises(openai.BadRequestError, "`input_reference.file_id` is not supported"):
        make({"input_reference": {"file_id": "file-1"}})


def check_errors(library: Any, client: Any, create: Any) -> None:
    """The two libraries give their errors the same names."""
    assert [model.id for model in client.models.list()] == [client.models.retrieve("k3").id, "tiny"]
    with raises(library.NotFoundError, "no model"):
        client.models.retrieve("other")
    with raises(library.AuthenticationError, "API key"):
        client.with_options(api_key="wrong").models.list()
    with raises(library.BadRequestError, "`colour` is not supported"):
        create(model="any", messages=QUESTION, max_tokens=1, stream=True, extra_body={"colour": 1})
    with raises(library.BadRequestError, "prompt is too long"):
        create(model="any", messages=[{"role": "user", "content": "1 " * 2 * CONTEXT}], max_tokens=1)
    with contextlib.ExitStack() as streams, raises(library.RateLimitError, "--queue"):
        for number in range(20):
            long = [{"role": "user", "content": f"{number} " * (CONTEXT // 4)}]
            streams.enter_context(create(model="any", messages=long, max_tokens=CONTEXT, stream=True))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    started = time.monotonic()
    warnings.simplefilter("ignore", DeprecationWarning)
    # Nothing may go to a proxy, nor any key of the user's to this server.
    for name in [name for name in os.environ if name.upper().startswith(("OPENAI_", "ANTHROPIC_"))]:
        del os.environ[name]
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    with serve(sys.argv[1]) as url:
        options: Any = {"api_key": KEY, "max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        of_openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        of_anthropic = anthropic.Anthropic(base_url=url, **options)
        check_chat(of_openai)
        # The library's type for a chunk of a completion lacks the null `finish_reason` that OpenAI itself sends.
        check_completions(openai.OpenAI(base_url=f"{url}/v1", **options | {"_strict_response_validation": False}))
        check_responses(of_openai)
        check_messages(of_anthropic)
        # Its type for a video knows only the four sizes of OpenAI's own models.
        check_videos(openai.OpenAI(base_url=f"{url}/v1", **options | {"_strict_response_validation": False}))
        check_errors(openai, of_openai, of_openai.chat.completions.create)
        check_errors(anthropic, of_anthropic, of_anthropic.messages.create)
    print(
        f"openai {openai.__version__} and anthropic {anthropic.__version__} pass in {time.monotonic() - started:.1f} s"
    )


if __name__ == "__main__":
    main()
