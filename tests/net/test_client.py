import random
import threading
import time

import pytest

import launching
from ding_rlhf import InputError
from ding_rlhf.errors import ResourceError
from ding_rlhf.net import client as http_client
from ding_rlhf.net import retries
from ding_rlhf.net.client import HttpClient, NoReplyError, RequestError
from serving import serving

KEY = "sk-test-123456"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_WAIT", 0.001)
    monkeypatch.setenv("TEST_KEY", KEY)


def value(_, reply):
    return reply["value"]


def test_requests_overlap_up_to_the_bound_and_come_back_in_order():
    together, inside, counts = threading.Barrier(3, timeout=20), set(), []

    def answer(request):
        inside.add(request.body)
        together.wait()
        time.sleep(0.02)
        counts.append(len(inside))
        inside.remove(request.body)
        return {"value": request.body}

    with serving(answer) as server:
        assert HttpClient(f"{server.url}/v1/?v=2", concurrency=3).post_all(range(9), value, "/x") == list(range(9))
    assert (max(counts), server.requests[0].path) == (3, "/v1/x?v=2")


@pytest.mark.parametrize(
    "fault", [(500, {}), (429, {}), (200, b"<html>"), {"other": 1}, None, (200, b"{", {"Content-Length": 99})]
)
def test_a_passing_fault_is_retried_without_touching_the_global_generator(fault):
    replies, state = iter([fault, fault, {"value": 1}]), random.getstate()
    with serving(lambda _: next(replies)) as server:
        assert HttpClient(server.url, retries=2).post_all([0], value) == [1]
    assert random.getstate() == state


def test_retry_after_holds_back_every_request():
    replies = iter([(429, {}, {"Retry-After": 0.4})])
    with serving(lambda _: next(replies, {"value": 1})) as server:
        first, second = HttpClient(server.url, concurrency=1, retries=0).post_all([0, 1], value)
    assert ("429" in str(first), second) == (True, 1)
    assert server.requests[1].time - server.requests[0].time >= 0.4


@pytest.mark.parametrize("headers", [{}, {"retry-after-ms": 30, "Retry-After": 9999}])
def test_a_rate_limit_is_waited_out_without_using_up_the_retries(headers):
    replies = iter([(429, {"error": {"code": "rate_limit_exceeded"}}, headers)] * 7)
    with serving(lambda _: next(replies, {"value": 1})) as server:
        assert HttpClient(server.url, retries=1).post_all([0], value) == [1]
    assert server.requests[1].time - server.requests[0].time >= headers.get("retry-after-ms", 0) / 1000


def test_a_rate_limit_that_never_ends_stops_the_run(monkeypatch):
    monkeypatch.setattr(http_client, "_LONGEST_RATE_LIMIT", 0.1)
    with serving(lambda _: (429, "slow down")) as server, pytest.raises(ResourceError, match=r"for 0.1 s.*slow down"):
        HttpClient(server.url).post_all([0], value)


def test_a_spent_quota_is_not_waited_for():
    reply = 429, {"error": {"type": "insufficient_quota", "code": "insufficient_quota"}}
    with serving(lambda _: reply) as server, pytest.raises(ResourceError, match="quota"):
        HttpClient(server.url, concurrency=1).post_all([0, 1], value)
    assert len(server.requests) == 1


@pytest.mark.parametrize(("reply", "tries"), [((503, KEY), 3), ((400, KEY), 1), ((429, {}, {"Retry-After": 9999}), 1)])
def test_a_lasting_fault_fails_that_request_alone_and_never_shows_the_key(reply, tries):
    with serving(lambda request: {"value": 1} if request.body else reply) as server:
        failed, fine = HttpClient(server.url, api_key_env="TEST_KEY", retries=2).post_all([0, 1], value)
    assert (type(failed), fine, len(server.requests)) == (RequestError, 1, tries + 1)
    assert KEY not in str(failed)
    assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"


def test_a_hung_request_meets_its_deadline():
    release = threading.Event()
    with serving(lambda request: {"value": request.body or release.wait(20)}) as server:
        failed, fine = HttpClient(server.url, timeout=1, retries=0).post_all([0, 1], value)
        release.set()
    assert (str(failed), fine) == ("no reply within 1 s", 1)


def test_a_server_that_goes_silent_is_not_asked_for_the_rest_until_the_next_call():
    with serving(lambda request: {"value": 1} if request.body else None) as server:
        client = HttpClient(server.url, concurrency=1, retries=0)
        results = client.post_all([1, *[0] * 50], value)
        assert len(server.requests) == 9
        assert [type(result) for result in results] == [int, *[NoReplyError] * 8, *[RequestError] * 42]
        assert client.post_all([1], value) == [1]


@pytest.mark.parametrize(("status", "message"), [(401, "refuses the key"), (404, "Check the URL")])
def test_a_wrong_key_or_route_stops_at_once(status, message):
    with serving(lambda _: (status, KEY)) as server, pytest.raises(InputError, match=message) as caught:
        HttpClient(server.url, api_key_env="TEST_KEY", concurrency=1).post_all([0, 1], value)
    assert (len(server.requests), KEY in str(caught.value)) == (1, False)


def test_a_server_that_was_never_there_is_named():
    url = f"http://127.0.0.1:{launching.free_port()}"
    with pytest.raises(ResourceError, match=f"{url} cannot be reached"):
        HttpClient(url, retries=1).post_all([0], value)


@pytest.mark.parametrize(
    ("url", "variable", "message"),
    [
        ("localhost:8000", None, "must have the form"),
        ("http://127.0.0.1:99999", None, "must have the form"),
        (f"http://me:{KEY}@127.0.0.1", None, "Use api_key_env"),
        (f"http://127.0.0.1/v1?api_key={KEY}", None, "Use api_key_env"),
        ("http://127.0.0.1", "ABSENT_KEY", "ABSENT_KEY"),
        ("http://127.0.0.1", KEY, "not the key itself"),
    ],
)
def test_bad_settings_are_refused_without_showing_a_key(url, variable, message):
    with pytest.raises(InputError, match=message) as caught:
        HttpClient(url, api_key_env=variable)
    assert KEY not in str(caught.value)
