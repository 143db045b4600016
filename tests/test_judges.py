"""Benchmarks with an LLM judge: a local model, or a mock server on loopback."""

import http.server
import json
import re
import threading
import time

import pytest

from jaxdistill.evaluation.judging import parse_preference, parse_rating, read_judge_prompts
from jaxdistill.inference import http_client
from jaxdistill.utils.errors import UserError
from jaxdistill.utils.files import read_lines
from tests.builders import write_jsonl

TWO_TURNS = [
    {"turns": ["red", "green"]},
    {"prompt": ["one", "two"], "reference": ["", "REFERENCE"]},
]
BASELINE = [{"instruction": word, "output": "BASE"} for word in ("red", "green", "blue", "one")]


@pytest.fixture
def start_judge(monkeypatch):
    """Yield a function that configures the mock server and returns the judge's settings.

    `get_verdict` maps a prompt to a verdict or an HTTP status.
    `reject` maps a request's body to an error's status, headers and message, or to None.
    """
    monkeypatch.setattr(http_client, "RETRIES", http_client.RETRIES.new(backoff_factor=0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            start.bodies.append(body)
            if error := start.reject(body):
                return self.send_json(*error)
            if body["messages"][-1]["content"] == "Reply with OK.":
                return self.send_json(200, {}, {"choices": [{"message": {"content": "OK"}}]})
            start.requests.append((self.path, self.headers["Authorization"], body))
            result = start.get_verdict(body["messages"][-1]["content"])
            completion = {"choices": [{"message": {"content": result}}]}
            if isinstance(result, int):
                return self.send_json(result, {}, start.requests[-1][1])
            return self.send_json(200, {}, completion)

        def send_json(self, status, headers, payload):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(payload).encode())

        def log_message(self, *_):
            pass

    def start(get_verdict, reject=lambda _: None):
        start.get_verdict, start.reject, start.requests, start.bodies = get_verdict, reject, [], []
        return {"judge": "wise", "judge_url": f"http://127.0.0.1:{server.server_port}/v1/"}

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield start
        server.shutdown()


def test_each_turn_is_rated_and_unparsed_verdicts_are_counted(evaluate, script, start_judge):
    requests = script(lambda _, messages: f"{messages[-1].content.upper()} {{question}}")
    verdicts = {"GREEN": "[[4]]", "RED": "Good. [[8]]", "TWO": "Nine.", "ONE": "[[10]]"}
    judge = start_judge(lambda text: next(verdicts[word] for word in verdicts if word in text))
    metrics = evaluate(TWO_TURNS, kind="rating", **judge).metrics
    values = {name: metrics[name].value for name in ("score", "turn1", "turn2", "unparsed")}
    assert values == {"score": 8, "turn1": 9, "turn2": 4, "unparsed": 1}
    assert [turn.content for turn in requests[2]] == ["red", "RED {question}", "green"]
    texts = [body["messages"][-1]["content"] for _, _, body in start_judge.requests]
    assert all("{question}" in text for text in texts)
    assert ["TWO" in text for text in texts] == ["REFERENCE" in text for text in texts]
    assert {
        (path, key, body["model"], body["temperature"]) for path, key, body in start_judge.requests
    } == {("/v1/chat/completions", None, "wise", 0)}


def extract_response_a(text):
    return re.search(r"<reply_A>\n(.*)", text)[1]


@pytest.mark.parametrize(
    ("verdict", "score", "unparsed"),
    [
        (lambda text: "[[A]]", 50, 0),
        (
            lambda text: (
                "[[A]]" if (extract_response_a(text) == "MINE") != ("red" in text) else "[[B]]"
            ),
            75,
            0,
        ),
        (
            lambda text: "" if "red" in text and extract_response_a(text) == "BASE" else "[[A]]",
            50,
            1,
        ),
        (lambda text: "I cannot say.", None, 8),
    ],
    ids=["position bias", "three wins", "one order unparsed", "nothing parsed"],
)
def test_win_rate_uses_both_orders(evaluate, script, start_judge, verdict, score, unparsed):
    script(lambda *_: "MINE")
    metrics = evaluate(BASELINE, kind="pairwise", **start_judge(verdict)).metrics
    assert (metrics["score"].value if "score" in metrics else None) == score
    assert metrics["unparsed"].value == unparsed


def test_baseline_is_the_rows_response_not_its_answer_column(evaluate, script, start_judge):
    script(lambda *_: "MINE")
    messages = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "BASE"}]
    judge = start_judge(lambda _: "[[C]]")
    evaluate([{"messages": messages, "answer": "7"}], kind="pairwise", **judge)
    assert {
        extract_response_a(body["messages"][-1]["content"]) for _, _, body in start_judge.requests
    } == {
        "MINE",
        "BASE",
    }


def test_transient_errors_are_retried_and_failures_keep_cached_verdicts(
    evaluate, script, start_judge, monkeypatch
):
    monkeypatch.setenv("JUDGE_API_KEY", "hush")
    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    requests, rows = script(lambda *_: "MINE"), [{"prompt": str(n)} for n in range(12)]
    results = iter([429, 503, *["[[5]]"] * 3])
    judge = start_judge(lambda _: next(results, 401)) | {"judge_requests": 1}
    with pytest.raises(
        UserError, match=r"problem 3: .* returned HTTP 401 .*\$JUDGE_API_KEY.*Bearer \*\*\*"
    ):
        evaluate(rows, kind="rating", **judge)
    assert {key for _, key, _ in start_judge.requests} == {"Bearer hush"}
    with pytest.raises(UserError, match="returned HTTP 500"):
        evaluate(rows, kind="rating", **start_judge(lambda _: 500) | {"judge_requests": 1})
    assert len(start_judge.requests) == 8
    assert (
        evaluate(rows, kind="rating", **start_judge(lambda _: "[[9]]")).metrics["score"].value == 8
    )
    assert (len(start_judge.requests), len(requests)) == (9, 12)
    with pytest.raises(
        UserError, match=r"verdicts\.jsonl, .*\n  judge is .another., expected .wise."
    ):
        evaluate(rows, kind="rating", **judge | {"judge": "another"})


def test_verdict_is_reused_only_for_the_same_response(evaluate, script, start_judge, tmp_path):
    script(lambda *_: "<think>SECRET</think>GOOD")
    with pytest.raises(UserError, match="returned HTTP 404"):
        evaluate(BASELINE, kind="rating", **start_judge(lambda _: 404) | {"judge": "mistyped"})
    judge = start_judge(
        lambda text: "[[9]]" if "GOOD" in text and "SECRET" not in text else "[[1]]"
    )
    assert evaluate(BASELINE, kind="rating", **judge).metrics["score"].value == 9
    (tmp_path / "out/mine/replies.jsonl").unlink()
    script(lambda key, _: "BAD" if key.problem else "GOOD")
    assert evaluate(BASELINE, kind="rating", **judge).metrics["score"].value == 3
    assert len(start_judge.requests) == 4 + 3


def test_request_exceeding_the_judge_context_counts_as_unparsed(
    evaluate, script, start_judge, monkeypatch
):
    monkeypatch.setenv("JUDGE_API_KEY", "context_length_exceeded")  # which the server echoes
    script(lambda *_: "MINE")
    judge = start_judge(lambda text: 400 if "blue" in text else "[[6]]")
    metrics = evaluate(BASELINE, kind="rating", **judge).metrics
    assert (metrics["score"].value, metrics["unparsed"].value) == (6, 1)


@pytest.mark.parametrize(
    ("unsupported", "status", "expected"),
    [
        (["max_tokens", "temperature"], 400, {"max_completion_tokens": 2048}),
        (["max_completion_tokens"], 422, {"max_tokens": 2048, "temperature": 0}),
        ([], 400, {"max_completion_tokens": 2048, "temperature": 0}),
    ],
    ids=["a reasoning model", "an older server", "vLLM"],
)
def test_a_rejected_parameter_is_replaced_once(
    evaluate, script, start_judge, capsys, unsupported, status, expected
):
    def reject(body):
        for name in body.keys() & unsupported:
            return status, {}, {"error": {"message": f"Unsupported parameter: '{name}'"}}
        return None

    script(lambda *_: "MINE")
    judge = start_judge(lambda _: "[[6]]", reject)
    assert evaluate(BASELINE, kind="rating", **judge).metrics["score"].value == 6
    assert len(start_judge.bodies) == 1 + bool(unsupported) + len(BASELINE)
    for _, _, body in start_judge.requests:
        assert body == {"model": "wise", "messages": body["messages"], **expected}
    assert ("rejects temperature 0" in capsys.readouterr().out) == ("temperature" not in expected)


@pytest.mark.parametrize(
    ("status", "message"), [(404, "no such model"), (400, "the limit exceeds the context length")]
)
def test_a_failing_judge_is_reported_before_any_completion_is_generated(
    evaluate, script, start_judge, status, message
):
    requests = script(lambda *_: "MINE")
    with pytest.raises(UserError, match=f"returned HTTP {status}: .*{message}"):
        evaluate(BASELINE, kind="rating", **start_judge(None, lambda _: (status, {}, message)))
    assert not requests
    expected = evaluate(BASELINE, kind="rating", **start_judge(lambda _: "[[6]]"))
    offline = start_judge(None, lambda _: (status, {}, message))
    assert evaluate(BASELINE, kind="rating", **offline) == expected


@pytest.mark.parametrize(("retry_after", "minimum_seconds"), [("0.5", 0.5), ("soon", 0)])
def test_any_retry_after_header_leads_to_a_retry(
    evaluate, script, start_judge, retry_after, minimum_seconds
):
    request_times = []

    def reject(_):
        request_times.append(time.monotonic())
        return (429, {"Retry-After": retry_after}, "") if len(request_times) == 1 else None

    script(lambda *_: "MINE")
    judge = start_judge(lambda _: "[[6]]", reject)
    assert evaluate(BASELINE, kind="rating", **judge).metrics["score"].value == 6
    assert request_times[1] - request_times[0] >= minimum_seconds


def test_duplicate_rows_are_judged_once(evaluate, script, start_judge):
    script(lambda *_: "MINE")
    judge = start_judge(lambda text: "[[2]]" if "red" in text else "[[8]]")
    scores = evaluate(BASELINE[:1] * 3 + BASELINE[1:2], kind="rating", **judge)
    assert (scores.metrics["score"].value, len(start_judge.requests)) == (5, 2)


def test_a_local_judge_writes_a_verdict_on_each_turn(evaluate, fixture_directory, tmp_path):
    judge = {"judge": str(fixture_directory / "teacher"), "judge_max_new_tokens": 4}
    metrics = evaluate(TWO_TURNS, kind="rating", **judge).metrics
    verdicts = read_lines(tmp_path / "out/mine/verdicts.jsonl")
    keys = {(line["problem"], line["part"]) for line in verdicts if line["ids"]}
    assert keys == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert metrics["unparsed"].value == 4
    assert "score" not in metrics


@pytest.mark.parametrize(
    ("verdict", "rating", "win"),
    [
        ("Rating: [[7.5]] [[B]]", 7.5, 1),
        ("<think>[[2]] [[B]]</think> [[3]], so [[3]] and [[A]]", 3, 0),
        ("It wrote [[10]] and [[A]], but I say [[2]] and [[B]]", None, None),
        ("[[11]] [[C]]", None, 0.5),
        ("<think>Maybe [[3]] and [[A]], though", None, None),
        ("7, or [7], or B", None, None),
    ],
)
def test_only_unambiguous_verdicts_are_parsed(verdict, rating, win):
    assert (parse_rating(verdict), parse_preference(verdict, part=1)) == (rating, win)


def test_judge_prompts_file_replaces_the_default_prompts(tmp_path):
    rows = [
        {"name": name, "system_prompt": "S", "prompt_template": "{question} {other}"}
        for name in read_judge_prompts(None)
    ]
    prompts = read_judge_prompts(str(write_jsonl(tmp_path / "all.jsonl", rows)))
    messages = prompts["pair-v2"].build_messages(question="Q")
    assert [turn.content for turn in messages] == ["S", "Q {other}"]
    with pytest.raises(UserError, match="it lacks 'pair-v2'"):
        read_judge_prompts(str(write_jsonl(tmp_path / "some.jsonl", rows[:-1])))
