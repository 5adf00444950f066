"""`encoderq run`, as a user starts it, and a store for it to reach."""

import json
import sys
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from encoderq_ops.processes import Child, free_port
from tests.support.site import encoderq, environment, eventually, http_get

COMMAND = [sys.executable, "-m", "encoderq_ops", "run"]
#: So that AWS's library asks nobody where it runs.
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}


def run(site, task, *arguments, status=0, **variables):
    """Gives what it has said."""
    finished = encoderq("run", task, *arguments, "--redis", site.url, **variables)
    assert "Traceback" not in finished.stderr, finished.stderr
    assert finished.returncode == status, finished.stderr
    return finished.stderr


def save(path, content=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        pq.write_table(pa.table(columns), path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows_of(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().splitlines()]


def names_in(folder):
    found = (x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())
    return sorted(name for name in found if not name.startswith("_"))


@contextmanager
def object_store(folder):
    """MinIO, with a bucket `lake`. Gives its file system, and what makes a key into a URL."""
    port, user, password = free_port(), "tester", "not-a-secret"
    (folder / "store" / "lake").mkdir(parents=True)
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "store"]
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "HOME": str(folder)}
    variables = environment(**settings, MINIO_BROWSER="off", MINIO_UPDATE="off")
    query = f"?scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"

    def url(key):
        return f"s3://{user}:{password}@lake/{key}{query}"

    with Child(command, folder / "minio.log", variables):
        eventually(lambda: http_get(port, "/minio/health/cluster")[0] == 200)
        yield pyarrow.fs.FileSystem.from_uri(url(""))[0], url
