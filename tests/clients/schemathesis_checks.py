"""A check that the schemathesis command loads."""

import schemathesis


@schemathesis.check
def no_unasked_server_error(_context, response, case):
    """A request that allots itself a few milliseconds rightly gets 504."""
    body = case.body if isinstance(case.body, dict) else {}
    asked = [body.get("allotted_ms"), (case.headers or {}).get("X-Encoderq-Allotted-Ms")]
    is_hasty = any(str(ms).isdecimal() and int(ms) < 10_000 for ms in asked)
    assert response.status_code < 500 or (is_hasty and response.status_code == 504)
