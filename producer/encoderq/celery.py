"""The app for `celery -A encoderq.celery` and Flower. `ENCODERQ_REDIS` names its Redis."""

from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from celery import Celery, bootsteps

from encoderq.connection import default_url


def celery_url(url: str) -> str:
    """A redis-py URL as Celery spells it."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    database = query.pop("db", None)
    user, password = (quote(query.pop(name, ""), safe="") for name in ("username", "password"))
    netloc = f"{user}:{password}@{parts.netloc}" if password else parts.netloc
    if parts.scheme == "unix":
        return f"redis+socket://{netloc}{parts.path}?virtual_host={database or 0}"
    # Celery takes the TLS options and no others, and unlike redis-py would trust any certificate.
    tls = {name: value for name, value in query.items() if name.startswith("ssl_")}
    options = urlencode({"ssl_cert_reqs": "required", **tls}) if parts.scheme == "rediss" else ""
    path = f"/{database}" if database else parts.path or "/0"
    return f"{parts.scheme}://{netloc}{path}?{options}".removesuffix("?")


def make_app(url: str, result_url: str | None = None, **settings: Any) -> Celery:
    made = Celery("encoderq", set_as_current=False)
    made.conf.update(
        broker_url=celery_url(url),
        result_backend=celery_url(result_url or url),
        accept_content=["json"],
        result_accept_content=["json", "msgpack"],
        **settings,
    )
    return made


class _RefuseStockWorker(bootsteps.Step):  # type: ignore[misc]
    def __init__(self, *_args: Any, **_options: Any) -> None:
        raise SystemExit(
            "This app has no tasks for `celery worker` to run, and a GPU needs a single owner. "
            "Start a worker with: encoderq worker --model ID"
        )


app = make_app(default_url())
app.steps["worker"].add(_RefuseStockWorker)
