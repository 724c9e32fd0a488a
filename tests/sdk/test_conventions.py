"""What clients rely on beyond the answer itself."""

import subprocess
from typing import Any

import pytest
from clients import Clients, request
from openai import BadRequestError
from server import MODEL_NAME, serve
from tiny_model import token_id
from wire import strict_json


def turns(*texts: str) -> Any:
    return [{"role": "user", "content": text} for text in texts]


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize(("skips", "expected"), [(True, [0, 0, 1, 1, 2]), (False, [0, 3, 4, 4, 5])])
def test_text_offsets_count_the_characters_of_the_text(
    clients: Clients, as_ids: bool, skips: bool, expected: list[int]
) -> None:
    extra = {
        "allowed_token_ids": [token_id("a")],
        "return_tokens_as_token_ids": as_ids,
        "skip_special_tokens": skips,
    }
    choice = clients.openai.completions.create(
        model=MODEL_NAME,
        prompt="<s>xé",
        echo=True,
        logprobs=0,
        max_tokens=1,
        extra_body=extra,
    ).choices[0]
    assert (choice.text.removeprefix("<s>"), choice.logprobs.text_offset) == (
        "xéa",
        expected,
    )


def test_streamed_text_offsets_are_those_of_the_whole_reply(clients: Clients) -> None:
    arguments = {
        "model": MODEL_NAME,
        **request("completions"),
        "seed": 1,
        "logprobs": 0,
    }
    whole = clients.openai.completions.create(**arguments).choices[0].logprobs.text_offset
    chunks = clients.openai.completions.create(**arguments, stream=True)
    assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == whole


@pytest.mark.parametrize(("route", "path"), [("chat", "chat/completions"), ("completions", "completions")])
def test_with_usage_every_chunk_but_the_last_has_a_null_one(clients: Clients, route: str, path: str) -> None:
    body = {**request(route), "stream": True, "stream_options": {"include_usage": True}}
    lines = clients.http.post(f"{clients.openai.base_url}{path}", json=body).content.split(b"\n")
    *others, last = [strict_json(line[6:])["usage"] for line in lines if line.startswith(b"data: {")]
    assert set(others) == {None} and last["total_tokens"] > 0


def test_anthropic_merges_turns_and_counts_their_tokens(clients: Clients) -> None:
    api, greedy = clients.anthropic.messages, {"temperature": 0}
    apart, joined = (
        api.create(
            model=MODEL_NAME,
            messages=messages,
            system="s",
            max_tokens=8,
            extra_body=greedy,
        )
        for messages in (turns("a", "b"), turns("a\nb"))
    )
    assert (apart.content, apart.usage) == (joined.content, joined.usage)
    counted = api.count_tokens(model=MODEL_NAME, messages=turns("a", "b"), system="s")
    assert counted.input_tokens == joined.usage.input_tokens
    assert api.count_tokens(model=MODEL_NAME, messages=turns("a" * 5000)).input_tokens > 5000


def test_anthropic_names_a_full_context(clients: Clients) -> None:
    arguments = {
        "messages": turns("a" * 480),
        "max_tokens": 100,
        "extra_body": {"ignore_eos": True},
    }
    whole = clients.anthropic.messages.create(model=MODEL_NAME, **arguments)
    with clients.anthropic.messages.stream(model=MODEL_NAME, **arguments) as stream:
        assert stream.get_final_message().stop_reason == whole.stop_reason == "model_context_window_exceeded"


def test_anthropic_lists_the_model(clients: Clients) -> None:
    (model,) = clients.anthropic.models.list()
    assert (model.id, model.type, model.display_name) == (
        MODEL_NAME,
        "model",
        MODEL_NAME,
    )
    assert model.created_at.year > 2000


@pytest.mark.parametrize(
    "extra", [{}, {"verify": True}, {"logit_bias": {"2": 100}}, {"return_entropy": True}]
)
@pytest.mark.parametrize("prompt", ["<s>", "<s>hello é"])
def test_echo_with_no_tokens_scores_the_prompt_alone(clients: Clients, prompt: str, extra: Any) -> None:
    def ask(max_tokens: int, **more: Any) -> Any:
        return clients.openai.completions.create(
            model=MODEL_NAME, prompt=[prompt] * 2, n=2, echo=True, logprobs=2, max_tokens=max_tokens, **more
        )

    alone, longer = ask(0, extra_body=extra), ask(1).choices[0].logprobs
    assert (alone.usage.completion_tokens, len(alone.choices)) == (0, 4)
    for choice in alone.choices:
        assert (choice.text, choice.finish_reason) == (prompt.removeprefix("<s>"), "length")
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            assert getattr(choice.logprobs, name) == getattr(longer, name)[:-1]


def test_echo_with_no_tokens_streams_the_prompt(clients: Clients) -> None:
    chunks = clients.openai.completions.create(
        model=MODEL_NAME, prompt="hi", echo=True, max_tokens=0, stream=True
    )
    assert [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks] == [("hi", "length")]


@pytest.mark.parametrize("extra", [{"echo": False}, {"echo": True, "min_tokens": 1}])
def test_no_tokens_is_otherwise_refused(clients: Clients, extra: Any) -> None:
    with pytest.raises(BadRequestError, match="max_tokens"):
        clients.openai.completions.create(model=MODEL_NAME, prompt="hi", max_tokens=0, extra_body=extra)


def test_metrics_pass_promtool(model: str) -> None:
    with serve(model, "--canary-period", "0") as server:
        clients = Clients(server)
        clients.text("chat")
        assert server.get("/nowhere")[0] == 404
        text = server.get("/metrics")[1]
    for kind in (
        "nan_rows_total",
        "request_seconds",
        "health",
        "ready",
        "topk_faults",
        "http_failures_total",
    ):
        assert f"# HELP logitguard_{kind} " in text
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (checked.returncode, checked.stderr) == (0, "")
