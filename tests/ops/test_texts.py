import pytest

from encoderq_ops.reading.reader import UnreadableFile, read_texts


def test_it_gives_the_texts_of_any_format(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\ntwo\n")
    (tmp_path / "a.csv").write_text("id,body\n1,one\n2,two\n")
    assert (
        read_texts(tmp_path / "a.txt") == read_texts(tmp_path / "a.csv", "body") == ["one", "two"]
    )


def test_a_row_that_fails_stops_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('"a"\n{')
    with pytest.raises(UnreadableFile, match="line 2: the line is not one whole JSON value"):
        read_texts(tmp_path / "a.jsonl")
