"""A failed generation raises in the client, and never looks like an answer."""

from collections.abc import Iterator
from typing import Any

import pytest
from clients import API_ERRORS, STATUS_ERRORS, STREAMED, WAYS, WHOLE, Clients, request, route_of
from server import MODEL_NAME, Server, serve, wait_until
from tiny_model import token_id
from wire import DONE, PATHS, Event, events

BANG = token_id("!")
# Each strikes after some tokens, when a stream has begun. The keys are the errors' codes.
FAULTS = {
    "nan_logits": ["--inject", "nan@8"],
    "inf_logits": ["--inject", "inf@8"],
    "degenerate_run": ["--inject", f"stuck={BANG}@8+", "--degenerate-token", str(BANG)],
    "flat_logits": ["--inject", "zero@8"],
    "dead_logits": ["--inject", "hole@8"],
    "stale_logits": ["--inject", "stale@8"],
    "audit_mismatch": ["--inject", "kv@8", "--verify"],
}
# Makes the output before the fault easy to recognise, wherever it might turn up.
MARK = "🙂"
MARKED: dict[str, Any] = {"allowed_token_ids": [token_id(MARK), BANG], "logit_bias": {str(BANG): -50}}


@pytest.fixture(params=FAULTS)
def code(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def faulty(model: str, code: str) -> Iterator[Clients]:
    """A fresh server, whose first request fails."""
    with serve(model, *FAULTS[code]) as server:
        yield Clients(server)


@pytest.fixture(scope="module")
def unhealthy(model: str) -> Iterator[Server]:
    with serve(model, "--inject", "nan@1+") as server:
        with pytest.raises(API_ERRORS):
            Clients(server).text("chat")
        wait_until(lambda: server.health() == 503, "the verdict")
        yield server


def whole_stream(clients: Clients, route: str) -> list[Event]:
    body = {"model": MODEL_NAME, **request(route), "temperature": 0, "stream": True}
    response = clients.http.post(clients.openai.base_url.join(PATHS[route]), json=body)
    assert response.status_code == 200
    return events(response.content)


@pytest.mark.parametrize("way", WHOLE)
def test_a_whole_reply_is_a_500_with_none_of_the_output(faulty: Clients, code: str, way: str) -> None:
    # No stale row is injected into a loop on one token.
    loops = [[token_id(MARK)] * 2] if code == "stale_logits" else []
    with pytest.raises(STATUS_ERRORS) as raised:
        faulty.text(way, **MARKED, bad_words=loops)
    response = raised.value.response
    assert response.status_code == 500
    body = response.json()
    assert MARK not in str(body) and "!!" not in str(body)
    if way == "messages":
        assert (body["type"], body["error"]["type"]) == ("error", "api_error")
    else:
        assert list(body) == ["error"] and body["error"]["code"] == code


@pytest.mark.parametrize("way", STREAMED)
def test_a_stream_raises_after_its_first_tokens(faulty: Clients, code: str, answer: str, way: str) -> None:
    received = ""
    with pytest.raises(API_ERRORS) as raised:
        for piece in faulty.ask(way):
            received += piece
    assert faulty.responses[-1].status_code == 200
    # An audit comes after the text, so some of what was streamed is wrong.
    assert received and answer.startswith(received[:3] if code == "audit_mismatch" else received.rstrip("!"))
    # A broken connection raises too, but has no body.
    assert ("api_error" if route_of(way) == "messages" else code) in str(raised.value.body)


@pytest.mark.parametrize("route", ["chat", "completions"])
def test_a_failed_openai_stream_ends_with_an_error_then_done(faulty: Clients, code: str, route: str) -> None:
    *chunks, error, last = (event.data for event in whole_stream(faulty, route))
    assert (error["error"]["code"], last) == (code, DONE)
    assert chunks and not any(choice["finish_reason"] for chunk in chunks for choice in chunk["choices"])


def test_a_failed_messages_stream_never_stops_its_message(faulty: Clients) -> None:
    *before, last = whole_stream(faulty, "messages")
    assert (last.name, last.data["error"]["type"]) == ("error", "api_error")
    names = {event.name for event in before} - {"ping"}
    assert names == {"message_start", "content_block_start", "content_block_delta"}


def test_a_failed_responses_stream_closes_no_item(faulty: Clients, code: str) -> None:
    stream = whole_stream(faulty, "responses")
    *before, error, failed = stream
    assert (error.name, error.data["error"]["code"]) == ("error", code)
    assert failed.name == "response.failed"
    assert (failed.data["response"]["status"], failed.data["response"]["output"]) == ("failed", [])
    names = [str(event.name) for event in before]
    assert "response.output_item.added" in names
    assert not [name for name in names if name.endswith((".done", ".completed", ".incomplete"))]
    assert [event.data["sequence_number"] for event in stream] == list(range(len(stream)))


@pytest.mark.parametrize("way", WAYS)
def test_an_unhealthy_server_raises_a_503(unhealthy: Server, way: str) -> None:
    with pytest.raises(STATUS_ERRORS) as raised:
        next(Clients(unhealthy).ask(way))
    assert raised.value.status_code == 503
    # Behind a load balancer, the next try reaches another replica.
    assert raised.value.response.headers["x-should-retry"] == "true"


@pytest.mark.parametrize("way", WHOLE)
def test_a_fault_of_the_model_invites_a_retry(faulty: Clients, way: str) -> None:
    with pytest.raises(STATUS_ERRORS) as raised:
        faulty.text(way)
    assert (raised.value.status_code, raised.value.response.headers["x-should-retry"]) == (500, "true")


@pytest.mark.parametrize("way", WHOLE)
def test_the_sdk_retries_past_one_nan_row(model: str, answer: str, way: str) -> None:
    with serve(model, *FAULTS["nan_logits"]) as server:
        clients = Clients(server, max_retries=2)
        assert clients.text(way) == answer
    assert [response.status_code for response in clients.responses] == [500, 200]


@pytest.mark.parametrize("way", WHOLE)
def test_a_run_that_a_client_forces_is_not_retried_and_harms_no_one(
    model: str, answer: str, way: str
) -> None:
    with serve(model, "--degenerate-token", str(BANG)) as server:
        clients = Clients(server, max_retries=2)
        with pytest.raises(STATUS_ERRORS):
            clients.text(way, logit_bias={str(BANG): 100})
        assert [(r.status_code, r.headers["x-should-retry"]) for r in clients.responses] == [(500, "false")]
        wait_until(lambda: server.totals().get("canaries_passed"), "the canary")
        assert server.health() == 200
        assert clients.text(way) == answer


@pytest.mark.parametrize("way", ["chat", "chat-stream", "completions", "completions-stream"])
def test_one_failed_choice_fails_the_request(model: str, way: str) -> None:
    with serve(model, *FAULTS["nan_logits"]) as server, pytest.raises(API_ERRORS) as raised:
        Clients(server).text(way, n=3, temperature=1, ignore_eos=True)
    assert "nan_logits" in str(raised.value.body)


@pytest.mark.parametrize("way", WAYS)
def test_a_request_can_ask_to_be_verified(model: str, answer: str, way: str) -> None:
    with serve(model, "--inject", "decode-drift@8") as server:
        with pytest.raises(API_ERRORS) as raised:
            Clients(server).text(way, verify=True)
        assert "audit_mismatch" in str(raised.value.body)
        assert Clients(server).text(way, verify=True) == answer
        assert (server.totals()["audits_failed"], server.totals()["audits_passed"]) == (1, 1)


def test_a_lasting_drift_in_decoding_turns_the_server_unhealthy_without_verify(model: str) -> None:
    with serve(model, "--inject", "decode-drift@1+", "--canary-period", "0.5") as server:
        Clients(server).http.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 2})
        wait_until(lambda: server.health() == 503, "the verdict")
        assert "decoding disagrees with prefill" in server.get("/health")[1]
