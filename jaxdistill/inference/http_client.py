"""A model behind an OpenAI-compatible endpoint."""

import concurrent.futures
import http.cookiejar
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import requests
import urllib3.exceptions
from requests.adapters import HTTPAdapter, Retry

from jaxdistill.config.evaluation import EvaluationConfig
from jaxdistill.data.messages import Message
from jaxdistill.distributed import hosts
from jaxdistill.storage.response_cache import Conversations, Line, ResponseKey, ResponseStream
from jaxdistill.utils.console import Console
from jaxdistill.utils.errors import UserError, prefix_errors

_REQUESTS_PER_THREAD = 8  # between saves
_CONTEXT_OVERFLOW = re.compile(r"context.(length|size|window)")
_TIMEOUT_SECONDS = (30, 600)  # to connect, and to respond
_INVALID_REQUEST_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_PROBE_MESSAGES = (Message("system", "Be brief."), Message("user", "Reply with OK."))


class _LenientRetry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Accept fractional seconds. Return 0, which selects the backoff, for a malformed value."""
        if re.fullmatch(r"\s*\d{0,9}\.\d+\s*", retry_after):
            retry_after = str(math.ceil(float(retry_after)))
        try:
            return super().parse_retry_after(retry_after)
        except urllib3.exceptions.InvalidHeader:
            return 0


# The backoff totals about two minutes, unless the server sends Retry-After.
RETRIES = _LenientRetry(
    total=7,
    backoff_factor=1,
    allowed_methods=None,
    status_forcelist=(408, 409, 429, 500, 502, 503, 504, 529),
    raise_on_status=False,
)


class EndpointClient:
    """Sends chat completion requests, without the parameters that the endpoint rejects."""

    def __init__(self, config: EvaluationConfig, console: Console):
        self._config, self._console = config, console
        base_url = str(config.judge_url).rstrip("/").removesuffix("/chat/completions")
        self._url = f"{base_url}/chat/completions"
        self._api_key = os.environ.get(config.judge_key_variable, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise UserError(f"${config.judge_key_variable} must be one line of ASCII")
        self._parameters = {"max_completion_tokens": config.judge_max_new_tokens, "temperature": 0}
        self._session = requests.Session()
        self._session.auth = self._add_authorization  # also keeps ~/.netrc from being used
        # Without cookies, the threads that share the session share only its connection pool.
        self._session.cookies.set_policy(http.cookiejar.DefaultCookiePolicy(allowed_domains=[]))
        adapter = HTTPAdapter(pool_maxsize=config.judge_requests, max_retries=RETRIES)
        self._session.mount(self._url, adapter)

    def check_connection(self) -> None:
        """Send one short request, so that a wrong URL, key, model or token limit fails early."""
        hosts.run_on_primary_host(lambda: self._parse_response(self._send_request(_PROBE_MESSAGES)))

    def request_verdicts(self, conversations: Conversations[Message]) -> ResponseStream:
        """Yield verdicts from the primary host. A failure stops new requests but keeps results."""
        failures: list[UserError] = []

        def request_verdict(key: ResponseKey) -> Line | None:
            try:
                with prefix_errors(f"problem {key.problem}"):
                    return None if failures else self._request_verdict(conversations[key])
            except UserError as error:
                failures.append(error)
                return None

        keys, thread_count = list(conversations), self._config.judge_requests
        batch_size = _REQUESTS_PER_THREAD * thread_count
        with (
            concurrent.futures.ThreadPoolExecutor(thread_count) as pool,
            self._console.track_progress("verdicts", len(keys)) as advance,
        ):
            for batch in (keys[i : i + batch_size] for i in range(0, len(keys), batch_size)):
                lines = hosts.run_on_primary_host(lambda: list(pool.map(request_verdict, batch)))  # noqa: B023
                yield from ((key, line) for key, line in zip(batch, lines, strict=True) if line)
                advance(len(batch), 0)
                with hosts.synchronize_errors():
                    if failures:
                        raise failures[0]
        if "temperature" not in self._parameters:
            self._console.print_message("The judge rejects temperature 0, so its default applied.")

    def _request_verdict(self, messages: Sequence[Message]) -> Line:
        response = self._send_request(messages)
        if _is_context_overflow(response):
            return {"text": "", "is_cut": True}
        return self._parse_response(response)

    def _send_request(self, messages: Sequence[Message]) -> requests.Response:
        body = {"model": self._config.judge, "messages": [turn.as_dict() for turn in messages]}
        parameters = self._parameters
        response = self._post_json({**body, **parameters})
        while adapted := _replace_rejected_parameter(parameters, response):
            parameters = adapted
            response = self._post_json({**body, **parameters})
            if response.status_code == HTTPStatus.OK:
                self._parameters = parameters
        return response

    def _post_json(self, body: Mapping[str, Any]) -> requests.Response:
        try:
            return self._session.post(
                self._url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False
            )
        except requests.RequestException as error:
            raise self._build_error(f"did not respond: {error}") from None

    def _add_authorization(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"
        return request

    def _parse_response(self, response: requests.Response) -> Line:
        if (status := response.status_code) != HTTPStatus.OK:
            hint = f" (the key is read from ${self._config.judge_key_variable})"
            hint = hint if status == HTTPStatus.UNAUTHORIZED else ""
            raise self._build_error(f"returned HTTP {status}{hint}: {response.text}")
        try:
            [choice] = response.json()["choices"]
            text = choice["message"]["content"] or ""
        except (ValueError, LookupError, TypeError):
            raise self._build_error(f"returned no chat completion: {response.text}") from None
        return {"text": str(text), "is_cut": choice.get("finish_reason") == "length"}

    def _build_error(self, reason: str) -> UserError:
        text = reason.replace(self._api_key, "***") if self._api_key else reason
        return UserError(f"the judge at {self._url} {textwrap.shorten(text, 400)}")


def _is_context_overflow(response: requests.Response) -> bool:
    is_bad_request = response.status_code == HTTPStatus.BAD_REQUEST
    return is_bad_request and bool(_CONTEXT_OVERFLOW.search(response.text))


def _replace_rejected_parameter(
    parameters: Mapping[str, Any], response: requests.Response
) -> dict[str, Any] | None:
    """Return the parameters to retry with, or None if `response` rejects none of them."""
    if response.status_code not in _INVALID_REQUEST_STATUSES or _is_context_overflow(response):
        return None
    adapted = dict(parameters)
    if "max_completion_tokens" in adapted and "max_completion_tokens" in response.text:
        adapted["max_tokens"] = adapted.pop("max_completion_tokens")  # older servers
    elif "temperature" in adapted and "temperature" in response.text:
        del adapted["temperature"]  # OpenAI's reasoning models
    else:
        return None
    return adapted
