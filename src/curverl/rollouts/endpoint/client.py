"""One call to a chat server, and its failures as short errors that never hold the key."""

import math
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

import httpx
from pydantic import ValidationError

from curverl.errors import UserError, excerpt
from curverl.jsonl import Row
from curverl.rollouts.endpoint.access import KEY, api_key, hidden
from curverl.rollouts.endpoint.replies import Reply

_CONNECT_SECONDS = 30


class Busy(Exception):
    """A failure that may pass. `seconds` is the wait that the server asked for."""

    def __init__(self, what: str, seconds: float = 0.0, is_overloaded: bool = False) -> None:
        super().__init__(what)
        self.seconds, self.is_overloaded = seconds, is_overloaded


class BadRequest(Exception):
    """The server refuses something in the body. `details` is all that it said."""

    def __init__(self, what: str, details: str) -> None:
        super().__init__(what)
        self.details = details


class ChatClient:
    def __init__(self, url: str) -> None:
        """`url` is as `base_url` gives it."""
        self.name, self._has_answered = f"the endpoint {url}", False
        base, mark, query = url.partition("?")
        try:
            self._url = httpx.URL(f"{base}/chat/completions{mark}{query}")
        except httpx.InvalidURL:
            raise UserError(f"--endpoint {excerpt(url)} is not a URL such as http://127.0.0.1:8080/v1") from None
        if not (api_key().isascii() and api_key().isprintable()):
            raise UserError(f"{KEY} holds a line break or a character outside ASCII; set it to the key alone")

    def session(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {api_key()}"} if api_key() else {},
            follow_redirects=False,
            trust_env=self._url.scheme == "https",  # A proxy could read the key in plain HTTP.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),  # A request may wait long in the server's queue.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def complete(self, session: httpx.AsyncClient, body: Row, subject: str) -> Reply:
        """The reply to `body`, which errors call `subject`."""
        try:
            response = await session.post(self._url, json=body)
        except httpx.RequestError as error:
            what = f"does not answer ({type(error).__name__}{_quoted(str(error))})"
            if not self._has_answered and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                raise UserError(f"{self.name} {what}; check the URL, and that the server has started") from None
            raise Busy(what) from None
        try:
            answer = response.json()
        except (ValueError, RecursionError):
            answer = None
        if response.is_success:
            with suppress(ValidationError):
                reply, self._has_answered = Reply.model_validate(answer), True
                if reply.is_aborted:
                    raise Busy(f"gave up on {subject}")
                return reply
        raise self._failure(response, answer, subject)

    def _failure(self, response: httpx.Response, answer: object, subject: str) -> Exception:
        status = response.status_code
        error = answer.get("error", answer) if isinstance(answer, dict) else response.text
        details = str(error)
        said = _quoted(str(error.get("message") or details) if isinstance(error, dict) else details)
        what = f"answered {subject} with {status}{said}"
        if 300 <= status < 400:
            place = _quoted(response.headers.get("location", "").partition("?")[0])
            return UserError(f"{self.name} redirects{place}; no redirect is followed, so give --endpoint the final URL")
        if status in (401, 403):  # The text of a 401 often quotes a part of the key.
            fix = f"check {KEY}" if api_key() else f"set {KEY} to its key"
            return UserError(f"{self.name} denies access ({status}{said if status == 403 else ''}); {fix}")
        if status in (400, 413, 422):
            return BadRequest(what, details)
        if (status in (408, 409, 429) or status >= 500) and status != 501 and "insufficient_quota" not in details:
            self._has_answered = True
            return Busy(what, retry_after(response.headers), status in (429, 503))
        if response.is_success:
            # A gateway that has sent its 200 can report a failure only in the body.
            if self._has_answered or (isinstance(answer, dict) and "error" in answer):
                return Busy(what)
            return UserError(f"{self.name} {what}, which is no chat completion; check the URL")
        fix = "; check --model, and the URL, which mostly ends in /v1" if status in (404, 405, 501) else ""
        return UserError(f"{self.name} {what}{fix}")


def retry_after(headers: httpx.Headers) -> float:
    """The seconds that a server asks for, given as milliseconds, seconds or a date; 0 if it names none."""
    for name, unit in ("retry-after-ms", 1e-3), ("retry-after", 1.0):
        with suppress(ValueError):
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return max(seconds, 0)
    with suppress(ValueError, OverflowError):
        if until := parsedate_tz(headers.get("retry-after", "")):
            now = parsedate_tz(headers.get("date", ""))  # The server's clock may differ from ours.
            return max(mktime_tz(until) - (mktime_tz(now) if now else time.time()), 0)
    return 0.0


def _quoted(said: str) -> str:
    """The key goes before the text is cut, or a part of it could stay."""
    return f", {excerpt(hidden(said.strip()), 300)}" if said.strip() else ""
