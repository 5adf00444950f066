import gzip

import pytest

from encoderq_ops.texts import UnreadableFile, read_texts

TEXTS = ["café", "one\x0ctwo"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "café\none\x0ctwo".encode()),
        ("a.txt", "café\r\n\r\none\x0ctwo\r\n".encode("utf-8-sig")),
        ("a.txt", "café\rone\x0ctwo\r".encode("utf-16")),
        ("a.txt", "café\none\x0ctwo\n".encode("cp1252")),
        ("A.JSONL.gz", gzip.compress(b'{"text": "caf\\u00e9"}\n\n"one\\ftwo"\n', mtime=0)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n", "holds no text"),
        ("a.txt", "ab".encode("utf-16-le"), "UTF-16"),
        ("a.csv", b"a,b", "one text to a line"),
        ("a.txt.gz", gzip.compress(b"abc", mtime=0)[:-4], "cannot read"),
        ("a.jsonl", b'"a"\n{', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "its fields are body"),
    ],
)
def test_an_unreadable_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableFile, match=message):
        read_texts(tmp_path / name)
