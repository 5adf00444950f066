"""Bearer keys, and what keeps tenants apart."""

import pytest

from encoderq_gateway.auth import ApiKeys
from tests.support.gateway import LocalGateway
from tests.support.site import encoderq, frozen

KEYS = "# tenant  key\nred red-key-1\n\nred\tred-key-2  # the new one\nblue blue-key\n"


@pytest.fixture(scope="module")
def locked(_served, tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.txt").write_text(KEYS)
    with LocalGateway(_served, "--api-keys", path) as gateway:
        yield gateway
    assert "-key" not in gateway.log.read_text()


def test_every_route_but_health_needs_a_key(locked):
    paths = locked.get("/openapi.json", key="blue-key").ok["paths"]
    asked = [(method, path) for path in paths for method in paths[path]]
    for method, path in [*asked, ("get", "/docs"), ("get", "/openapi.json")]:
        body = [{}] * (method == "post")
        for key in (None, "blue-ke", "blue"):
            answer = getattr(locked, method)(path, *body, key=key)
            assert answer.status == (200 if path == "/health" else 401), path
    assert answer.headers["www-authenticate"] == "Bearer"
    assert locked.post("/embed", {"inputs": "a"}, key="blue-key").ok


def test_a_tenant_can_fetch_and_cancel_only_its_own(locked, served):
    with frozen(served.workers[0]):
        body = {"texts": "a", "job": "nightly"}
        red, blue = (
            locked.post("/tasks/embed/submit", body, key=key).headers["location"]
            for key in ("red-key-1", "blue-key")
        )
        native = served.send(texts="a", job="nightly")
        assert [served.redis.xlen(f"{served.stream()}:{name}") for name in ("red", "blue")] == [
            1,
            1,
        ]
        assert locked.get(red, key="blue-key").status == 404
        assert locked.delete(red, key="blue-key").status == 404
        assert locked.delete("/jobs/nightly", key="blue-key").status == 204
    assert locked.get(f"{blue}?wait_ms=60000", key="blue-key").status == 410
    assert locked.get(f"{red}?wait_ms=60000", key="red-key-2").json["status"] == "ok"
    assert locked.get(red, key="blue-key").status == 404
    assert locked.get(f"/requests/{native}", key="blue-key").status == 404
    assert served.reply(native)["status"] == "ok"


def test_beyond_loopback_it_wants_keys_or_the_flag():
    run = encoderq("gateway", "--host", "0.0.0.0")
    assert run.returncode == 2
    assert "--allow-anonymous" in run.stderr


@pytest.mark.parametrize("text", [KEYS, "\ufeff" + KEYS.replace("\n", "\r\n"), KEYS.rstrip()])
def test_a_file_of_keys_as_editors_save_it(tmp_path, text):
    (tmp_path / "keys").write_bytes(text.encode())
    keys = ApiKeys(tmp_path / "keys")
    given = [b"Bearer red-key-1", b"bearer  red-key-2", b"Bearer blue-key"]
    assert list(map(keys.tenant_of, given)) == ["red", "red", "blue"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# none yet\n", "no key"),
        (b"secret\n", "line 1 must have two words"),
        (b"secret #red\n", "line 1 must have two words"),
        (b"secret0123456789abcdef red\n", "the tenant comes first"),
        (b'red "secret"\n', "no quotes"),
        (b"red: secret\n", "tenant's name"),
        (b"red secret\nblue secret\n", "line 2 gives an earlier line's key"),
        ("red secret".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_and_not_quoted(tmp_path, content, cause):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as raised:
        ApiKeys(tmp_path / "keys")
    assert "secret" not in str(raised.value)
