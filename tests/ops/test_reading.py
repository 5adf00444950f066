import csv
import gzip
import hashlib
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from encoderq_ops.reading.lines import decode, split_lines
from encoderq_ops.reading.reader import Reader
from encoderq_ops.reading.rows import InputLayout, Notes, UnreadableFile

TEXTS = ["Café, s’il vous plaît", '"Hello" she said', "a;b\x0cc", "the end"]
IDS = ["007", "b", "c", "d"]


def table(rows=None, header=("id", "text"), **dialect):
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n", **dialect)
    writer.writerows([header, *(rows or zip(IDS, TEXTS, strict=True))])
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out)
    return out.getvalue()


SAMPLES = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "a.jsonl": "".join(json.dumps({"text": x}, ensure_ascii=False) + "\n" for x in TEXTS),
}
SAVED = {
    **{x: lambda text, x=x: text.encode(x) for x in ["utf-8-sig", "utf-16", "utf-32", "cp1252"]},
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "big-endian with no mark": lambda text: text.encode("utf-16-be"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode(),
    "Windows twice": lambda text: text.replace("\n", "\r\r\n").encode(),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "DOS": lambda text: text.encode() + b"\x1a",
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last end": lambda text: text.rstrip().encode(),
    "gzip in parts": lambda text: b"".join(gzip.compress(x.encode()) for x in (text[:9], text[9:])),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")

    def read(name, content, **layout):
        """Each row is its text, or its failure's code."""
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with Reader(folder / name, InputLayout(**layout)) as reader:
            read.lines, read.ids, texts = map(list, zip(*reader, strict=True))
        read.notes = "\n".join(reader.notes.sentences())
        return [getattr(text, "code", text) for text in texts]

    return read


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_however_it_is_saved(read, name, way):
    assert read(name, SAVED[way](SAMPLES[name])) == TEXTS


@pytest.mark.parametrize("name", SAMPLES)
def test_a_format_is_known_without_its_name(read, name):
    assert read("data", SAMPLES[name]) == TEXTS
    assert "--input-format" in read.notes


@pytest.mark.parametrize(
    "content",
    [
        table(delimiter=";"),
        table(delimiter="|", quoting=csv.QUOTE_ALL),
        table(header=(" ID", "Text ")),
        "sep=;\n" + table(delimiter=";"),
        "Export\n" + table(header=("id", "text", "note")),
        "Text\n\n" + table(),
        'Report,\n"Made on, 3 May"\n,\n' + table() + ",\n,\n",
        table().replace("\n", ",\n"),
        table().replace("\n", ",\n").replace(",\n", "\n", 1),
        table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
        table(zip(IDS[:2], TEXTS, strict=False))
        + "\ufeff"
        + table(zip(IDS[2:], TEXTS[2:], strict=True)),
        "id\ttext\n" + "".join(f"{x}\t{text}\n" for x, text in zip(IDS, TEXTS, strict=True)),
    ],
)
def test_tables_as_people_lay_them_out(read, content):
    assert read("a.csv", content) == TEXTS
    assert read("a.csv", content, id_column="id") == TEXTS
    assert read.ids == IDS


@given(
    st.lists(st.text('ab ,;|"\n\t', min_size=1).map("x{}x".format), min_size=1, max_size=8),
    st.sampled_from(",;|"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(read, texts, delimiter):
    content = table(list(enumerate(texts)), delimiter=delimiter)
    assert read("a.csv", content.replace("\n", "\r\n")) == texts


@given(
    st.lists(st.text("aé€😀 ", min_size=1), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(4, 9),
)
def test_where_chunks_end_does_not_matter(lines, end, size):
    content, notes = "".join(line + end for line in lines).encode(), Notes()
    chunks = (content[n : n + size] for n in range(0, len(content), size))
    assert list(split_lines(decode(chunks, "utf-8", notes), notes)) == lines


def test_one_column_keeps_its_commas(read):
    assert read("a.csv", 'text\nyes, no\n"a ""b"""\nsee, text\n') == [
        "yes, no",
        'a "b"',
        "see, text",
    ]


def test_a_table_with_no_header_has_numbered_columns(read):
    content = table().partition("\n")[2]
    assert read("a.csv", content, header=False, column="2", id_column="1") == TEXTS
    assert read.ids == IDS
    assert read("a.csv", "a, b\nc\nd\n", header=False) == ["a, b", "c", "d"]


def test_excels_sep_line_is_no_row_of_a_table_with_no_header(read):
    assert read("a.csv", "sep=;\n1,5;a\n2,5;b\n", header=False, column="2") == ["a", "b"]
    assert read.lines == [2, 3]


@pytest.mark.parametrize(
    "content",
    [
        "id,kind,body\n1,image,a\n2,text,b\n3,image,c\n",
        ",kind,body\n1,text,a\n2,image,b\n",
        'id,body\n1,"image; text; sound"\n2,b\n3,c\n',
    ],
)
def test_a_row_of_data_that_holds_the_word_text_is_not_the_header(read, content):
    with pytest.raises(UnreadableFile, match=r"no column is named 'text'.*'body'"):
        read("a.csv", content)


@pytest.mark.parametrize("layout", [{"column": "text"}, {"id_column": "id"}])
def test_a_header_below_a_row_of_its_width_is_found_by_a_name_that_was_given(read, layout):
    assert read("a.csv", "Made on,3 May\n" + table(), **layout) == TEXTS


def test_a_stray_delimiter_is_not_taken_for_the_one_that_ends_other_rows(read):
    assert read("a.csv", "id,text\n1,a,\n2,yes, no\n3,c,\n") == ["a", "malformed", "c"]


def test_a_raw_tab_in_json_is_read_on_the_first_line_as_on_any_other(read):
    for name in ("a.jsonl", "data"):
        assert read(name, '{"text": "a\tb"}\n' * 2) == ["a\tb"] * 2


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.parquet"])
def test_how_far_a_row_is_does_not_go_by_how_much_was_read_ahead(tmp_path, name):
    texts = [hashlib.sha256(b"%d" % n).hexdigest() for n in range(20_000)]
    plain = "\n".join(texts).encode()
    saved = {"a.txt": plain, "a.txt.gz": gzip.compress(plain), "a.parquet": parquet(text=texts)}
    (tmp_path / name).write_bytes(saved[name])
    with Reader(tmp_path / name, InputLayout()) as reader:
        fractions = [reader.fraction_at(line) for line, _, _ in reader]
    assert fractions[199] == pytest.approx(0.01, abs=0.01)
    assert fractions[9_999] == pytest.approx(0.5, abs=0.15)
    assert fractions[-1] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_lie_across_two_chunks(read, encoding, shift):
    texts = ["a" * (shift + 1), *["BMW 😀 日本語のテキスト 😀😀"] * 20_000]
    assert read("a.txt", "\n".join(texts).encode(encoding)) == texts


def test_a_late_accent_decides_the_encoding(read):
    assert read("a.txt", ("plain line\n" * 60_000 + "café").encode("cp1252"))[-1] == "café"
    assert "Windows-1252" in read.notes


def test_a_stray_byte_or_return_stays_in_its_own_row(read):
    content = "é\nü\n".encode() + b"a\xffb\nc\rd\n"
    assert read("a.txt", content, encoding="utf-8") == ["é", "ü", "a\udcffb", "c d"]
    assert "carriage return was read as a space: 1, the first on line 4" in read.notes


def test_blank_rows_are_counted_or_kept(read):
    assert read("a.txt", "a\n\n\nb\n") == ["a", "b"]
    assert (read.lines, "2, the first on line 2" in read.notes) == ([1, 4], True)
    assert read("a.txt", "a\n\nb\n", keep_blank_rows=True) == ["a", "no_text", "b"]


def test_a_bad_row_of_a_table_fails_alone(read):
    content = 'id,text,x\n1,"two\nlines",\n2,yes, no,\n3,,\n,d,\n5,"e"e,\n6\n7,g\n8,h,\n'
    assert read("a.csv", content, id_column="id") == [
        *["two\nlines", "malformed", "no_text", "no_id", "malformed", "malformed", "g", "h"]
    ]
    assert read.lines == [2, 4, 5, 6, 7, 8, 9, 10]
    assert "fewer cells than the header: 1, the first on line 9" in read.notes


def test_a_bad_line_of_json_fails_alone(read):
    lines = [
        '{"id": 1, "text": "a", "x": NaN}',
        '{"ID": 123456789012345678901234567890, "Text": "b"}',
        '{"id": 3.0, "text": null}',
        '{"id": 4, "text": "cut',
        '{"id": [5], "text": "e"}',
        '{"id": 123456789012345678901, "text": "f"}',
        "[" * 100_000,
    ]
    texts = read("a.jsonl", "\n".join(lines), id_column="id")
    assert texts == ["a", "b", "no_text", "malformed", "no_id", "f", "malformed"]
    assert read.ids == [
        1,
        123456789012345678901234567890,
        3,
        None,
        None,
        123456789012345678901,
        None,
    ]


@pytest.mark.parametrize("packed", [bytes, gzip.compress])
def test_parquet(read, packed):
    content = parquet(Text=pa.array(["a", None, "c"]).dictionary_encode(), id=[1, 2, 3], x=[0] * 3)
    assert read("data", packed(content), id_column="id") == ["a", "no_text", "c"]
    assert read.ids == [1, 2, 3]


def test_parquet_ids_that_pandas_made_floats_are_whole_numbers_again(read):
    content = parquet(text=["a", "b", "c"], id=[1.0, float("nan"), 2.5])
    assert read("a.parquet", content, id_column="id") == ["a", "no_id", "c"]
    assert read.ids == [1, None, "2.5"]


def test_a_stray_byte_in_parquet_stays_in_its_own_row(read):
    content = parquet(text=pa.array([b"a", b"b\xff"]).view(pa.string()))
    assert read("a.parquet", content) == ["a", "b\udcff"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела", "cp1251"),
        ("これはテストです", "shift_jis"),
        ("这是一个测试文本", "gbk"),
        ("Zażółć gęślą jaźń, była mała", "cp1250"),
        ("Un café, s’il vous plaît", "mac_roman"),
        ("Grüße aus Köln, très bien", "cp850"),
    ],
)
def test_another_code_page_is_refused_or_noted_until_it_is_named(read, text, encoding):
    try:
        read("a.txt", text.encode(encoding))
    except UnreadableFile as error:
        read.notes = str(error)
    assert "--encoding" in read.notes
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]


MANY_ROWS = "id\ttext\n" + "1\ta\n" * 300


@pytest.mark.parametrize(
    ("name", "content", "layout", "message"),
    [
        ("a.txt", "\n", {}, "holds no text"),
        ("a.csv", "id,text\n", {}, "holds no text"),
        ("a.txt", "a\n", {"input_format": "text", "id_column": "id"}, "has no columns"),
        ("a.txt", bytes(range(256)), {}, "does not look like text"),
        ("a.txt", "ab\n".encode("utf-16")[:-1], {"encoding": "utf-16"}, "cannot decode"),
        ("a.txt", "très bien\n".encode() * 5000 + b"a\xffb\n", {}, "--encoding"),
        ("a.txt.gz", gzip.compress(b"abc")[:-4], {}, "cannot read"),
        ("a.csv", b"PK\x03\x04", {}, "save it as CSV"),
        ("a.csv", "id;body\n1;a\n", {}, "there are 'id', 'body'.*--no-header"),
        ("a.csv", "text,text\na,b\n", {}, "2 columns are named"),
        ("a.csv", table(), {"id_column": "key"}, "--id-column"),
        ("a.csv", "1,5;a\n2,5;b\n", {"header": False, "column": "2"}, "--delimiter"),
        ("a.csv", 'id,text\n1,"open\n2,b\n3,"c"\n', {}, "opens on line 2"),
        ("a.tsv", MANY_ROWS + '2\t"open\n3\tsix feet 2"\n', {}, "lines 302 to 303"),
        ("a.json", '[\n{"text": "a"}]', {}, "JSON array"),
        ("a.json", '{\n"text": "a"\n}', {}, "line 1 is not one whole JSON value"),
        ("a.jsonl", '{"body": "a"}', {}, "there are 'body'"),
        ("a.parquet", parquet(text=["a"])[:-5], {}, "not whole Parquet"),
        ("a.parquet", parquet(text=[1]), {}, "holds int64"),
        (
            "a.parquet",
            parquet(text=["a"], id=pa.array([1 << 62], pa.timestamp("us"))),
            {"id_column": "id"},
            "'id' holds timestamp.*--id-column",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_an_unreadable_file_is_explained(read, name, content, layout, message):
    with pytest.raises(UnreadableFile, match=message):
        read(name, content, **layout)
