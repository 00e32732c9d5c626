import csv
import gzip
import io
import json
from contextlib import suppress
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError
from orchestrator.data.layout import Layout
from orchestrator.data.readers import json_reader
from orchestrator.data.readers.formats import read_records
from orchestrator.data.readers.records import place
from orchestrator.data.schemas.conversations import conversation_of
from orchestrator.data.values import LONGEST_ROW
from orchestrator.templates.conversation import BadRow

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
# A carriage return within a cell is a line end like any other.
TEXT = st.text(st.sampled_from("ab ,;\t|\"'\n\\{}[]/`é字😀\u2028"), max_size=12).map("x{}y".format)
PAIRS = st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5)
ROW = '{"prompt": "q", "completion": "a"}'


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def save(name, content, encoding="utf-8"):
        content = content.encode(encoding) if isinstance(content, str) else content
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return folder / name

    return save


def pairs_in(path, **options):
    rows = [record.value() for record in read_records(path, **options)]
    layout = options.get("layout", Layout())
    read = [conversation_of(row, for_test=False, layout=layout) for row in rows]
    return [tuple(turn["content"] for turn in row.messages) for row in read]


JSON_STYLES = {
    "lines": lambda rows, dump: "\n\n".join(map(dump, rows)),
    "lines with commas": lambda rows, dump: ",\n".join(map(dump, rows)),
    "array": lambda rows, dump: dump(rows),
    "indented": lambda rows, dump: dump(rows, indent=2),
    "trailing comma": lambda rows, dump: dump(rows, indent=1)[:-2] + ",\n]",
    "one after another": lambda rows, dump: "".join(dump(row, indent=2) for row in rows),
    "fenced": lambda rows, dump: f"```json\n// rows\n{dump(rows, indent=2)}\n```",
    "wrapped": lambda rows, dump: dump({"version": 1, "data": rows}),
    "pandas": lambda rows, dump: dump(
        {name: {str(i): row[name] for i, row in enumerate(rows)} for name in rows[0]}
    ),
}


@given(
    PAIRS,
    st.sampled_from(list(JSON_STYLES)),
    ENCODINGS,
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["a.json", "a.JSONL", "a.json.gz"]),
    st.booleans(),
)
def test_json_however_saved_gives_its_rows(saved, pairs, style, encoding, end, name, escaped):
    rows = [{"Prompt": prompt, "completion": answer} for prompt, answer in pairs]
    text = JSON_STYLES[style](rows, lambda v, **how: json.dumps(v, ensure_ascii=escaped, **how))
    assert pairs_in(saved(name, text.replace("\n", end), encoding)) == pairs


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(VALUES, min_size=2, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_is_cut_into_its_items_wherever_the_buffer_ends(saved, items, block, indent):
    with mock.patch.object(json_reader, "BLOCK", block):
        records = list(read_records(saved("a.json", json.dumps(items, indent=indent))))
    assert [record.value() for record in records] == items
    assert len({(record.line, record.item) for record in records}) == len(items)


@pytest.mark.parametrize("number", ["-10.25", "12e3", "1.5E+20", "1.5e-20"])
def test_a_number_is_read_whole_wherever_the_buffer_ends(saved, number):
    path = saved("a.json", f"[{number}, {number}]")
    for block in range(1, 2 * len(number) + 4):
        with mock.patch.object(json_reader, "BLOCK", block):
            assert [record.value() for record in read_records(path)] == [float(number)] * 2


@given(
    PAIRS,
    st.sampled_from(",;\t|"),
    ENCODINGS,
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    st.sampled_from(["", "Questions, 2024\n\n", "sep=;\n", "Question\n"]),
    st.sampled_from(["a.csv", "a.tsv", "a.csv.gz", "a.txt"]),
)
def test_a_table_however_saved_gives_its_rows(
    saved, pairs, delimiter, encoding, end, quoting, title, name
):
    table = io.StringIO()
    rows = [
        ["", "Question", "ANSWER", ""],
        *([i, *pair, ""] for i, pair in enumerate(pairs)),
        [""] * 4,
    ]
    csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    assert pairs_in(saved(name, (title + table.getvalue()).replace("\n", end), encoding)) == pairs


PIECES = [
    b"[",
    b"]",
    b"{",
    b"}",
    b'"',
    b",",
    b":",
    b"\n",
    b"\t",
    b"\0",
    b"\xff",
    b"\\",
    b"1",
    b"//",
]
PIECES += [ROW.encode(), b"prompt,response\n", b'"messages"', b"PAR1", b"\x1f\x8b", b"\xff\xfe"]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(["a.json", "a.csv", "a.txt", "a"]))
def test_any_bytes_give_rows_or_a_message_that_names_the_file(saved, pieces, name):
    path = saved(name, b"".join(pieces))
    try:
        for record in read_records(path):
            assert record.line >= 1
            with suppress(BadRow):
                conversation_of(record.value(), for_test=False)
    except InputError as error:
        assert str(error).startswith(str(path))


def test_rows_are_named_by_their_line_and_on_a_shared_line_by_their_number(saved):
    def places(name, text):
        return [place(name, r.line, r.item) for r in read_records(saved(name, text))]

    assert places("a.json", f"[\n{ROW},\n\n{ROW}, {ROW}]") == [
        "a.json:2",
        "a.json:4",
        "a.json:4: item 3",
    ]
    assert places("a.csv", 'Title\nprompt,response\n"a\nb",c\n\nd,e') == ["a.csv:3", "a.csv:6"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", f"[\n{ROW},\n{ROW[:-1]} oops}}\n]", r"a.json:3: not valid JSON .*'oops}'"),
        ("a.json", f"[\n{ROW},\n{ROW}\n", "a.json:4: .*cut short"),
        ("a.json", "[" * 100_000, "a.json:1: nested over 64"),
        ("a.jsonl", f'{ROW}\n{{"prompt": "{"a" * LONGEST_ROW}', "a.jsonl:2: .* over 16 MiB"),
        ("a.json", f'[{ROW},\n{{"prompt": "{"a" * LONGEST_ROW}"}}]', "a.json:2: .* over 16 MiB"),
        ("a.csv", 'prompt,response\na,b\n"c,d\ne,f\n', "a.csv:3: a quoted cell does not end"),
        ("a.csv", "hello,world\n", "a.csv:1: no header .*data.columns"),
        ("a.csv", "prompt,response,Response\na,b,c\n", 'a.csv:1: two columns are named "Response"'),
        ("a.csv", b"PK\x03\x04rest", "a.csv cannot be read as a workbook"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.jsonl", gzip.compress(ROW.encode(), mtime=0)[:-9], "cut short"),
        ("a.jsonl", ROW.encode("utf-16").replace(b"q\0", b"\0\xd8"), "a.jsonl:1: not UTF-16"),
        ("a.txt", "Диск полон.\n".encode("utf-16-le"), "a.txt:1: not UTF-8 .*data.encoding"),
        ("a.jsonl", ROW.encode("utf-16-be"), "a.jsonl:1: not UTF-8 .*data.encoding"),
        ("a.parquet", b"PAR1 and no more", "a.parquet:1: cannot be read"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_broken_file_is_refused_with_its_line_and_cause(saved, name, content, message):
    with pytest.raises(InputError, match=message):
        list(read_records(saved(name, content)))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "prompt,response\nwell, then,yes\n", "3 cells under 2 .* comma"),
        ("a.jsonl", ROW[:-1] + ', "prompt": "other"}', '"prompt" twice'),
    ],
)
def test_a_row_that_could_be_misread_is_bad(saved, name, content, cause):
    with pytest.raises(BadRow, match=cause):
        pairs_in(saved(name, content))


@pytest.mark.parametrize(
    ("content", "pairs", "note"),
    [
        ("prompt,response\na,b\n\ufeffprompt,response\nc,d", [("a", "b"), ("c", "d")], "repeats"),
        ('Export\nprompt, response\nNA, "1,50"', [("NA", "1,50")], '"Export" above'),
        ('prompt\tresponse\n"Hi" she said\t"\n', [('"Hi" she said', '"')], ""),
        ("prompt,response\n  indented,007\n", [("  indented", "007")], ""),
    ],
)
def test_what_a_table_needed_is_said(saved, content, pairs, note):
    notes = []
    assert pairs_in(saved("a.csv", content), note=notes.append) == pairs
    assert [note in text for text in notes] == [True] * bool(note)


def test_mapped_names_find_the_header(saved):
    layout = Layout(columns={"prompt": "ticket_text", "response": "fix"})
    path = saved("a.csv", "March\nTicket Text;Fix\nslow;restart\n")
    assert pairs_in(path, layout=layout) == [("slow", "restart")]


def test_parquet_and_arrow_lose_the_nulls_that_their_columns_added(saved):
    rows = [
        {"messages": [{"role": "user", "content": "q"}], "tools": [{"name": "f", "of": {"a": 1}}]},
        {"messages": [{"role": "user", "name": "x"}], "tools": [{"name": "g", "of": {"b": "c"}}]},
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, parquet := saved("a.parquet", ""), row_group_size=1)
    with pa.ipc.new_stream(str(arrow := saved("a.arrow", "")), table.schema) as writer:
        writer.write_table(table)
    for path in (parquet, arrow):
        assert [(record.line, record.value()) for record in read_records(path)] == [
            *enumerate(rows, 1)
        ]


def test_a_text_file_holds_a_document_a_line(saved):
    records = read_records(saved("a.txt", "The answer, they said.\r\n\r\ntext\n"))
    assert [(r.line, r.value()) for r in records] == [
        (1, {"text": "The answer, they said."}),
        (3, {"text": "text"}),
    ]


WORDS = {
    "cp1252": "Größe 5 €",
    "cp1251": "Диск полон",
    "gb18030": "磁盘已满怎么办",
    "shift_jis": "ディスクが一杯です",
}
TEXT_FILES = {
    "a.csv": ("prompt,response\n", "q,{}\n", ""),
    "a.tsv.gz": ("prompt\tresponse\n", "q\t{}\n", ""),
    "a.jsonl": ("\n", '{{"prompt": "q", "response": "{}"}}\n', ""),
    "a.json.gz": ("[\n", '{{"prompt": "q", "response": "{}"}},\n', "]"),
    "a.txt": ("\n", "{}\n", ""),
}


def text_file(name, answers):
    start, row, end = TEXT_FILES[name]
    return start + "".join(map(row.format, answers)) + end


def answers_in(path, encoding=None):
    return [list(r.value().values())[-1] for r in read_records(path, encoding=encoding)]


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_code_page_is_never_guessed_however_late_it_shows(saved, name):
    for encoding, words in WORDS.items():
        answers = ["plain " * 10_000 + "text"] * 6 + [words]
        path = saved(name, text_file(name, answers), encoding)
        with pytest.raises(InputError, match=rf"{name}:8: not UTF-8 text.* data\.encoding"):
            answers_in(path)
        assert answers_in(path, encoding) == answers


@given(
    st.sampled_from(list(TEXT_FILES)),
    st.sampled_from(
        [*WORDS.items(), ("iso2022_jp", "満杯"), ("utf-16-le", "Диск полон"), ("utf-32-be", "disk")]
    ),
    st.sampled_from([None, "utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_the_named_encoding_leaves_unicode_files_as_they_are(saved, name, named, written):
    encoding, words = named
    path = saved(name, text_file(name, [words, "b"]), written or encoding)
    assert answers_in(path, encoding) == [words, "b"]


def test_a_file_in_two_encodings_or_a_wrong_one_is_refused(saved):
    path = saved("a.txt", "Größe\n".encode() + "Café\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"a.txt:2: not UTF-8 text, though line 1 is"):
        answers_in(path, "cp1252")
    with pytest.raises(InputError, match=r"a.txt:2: not CP1252 text"):
        answers_in(saved("a.txt", b"a\n\x81\n"), "cp1252")
    # In cp1251, this one word is valid UTF-8 too.
    answers = ["Ні", *["Так"] * 9]  # noqa: RUF001
    assert answers_in(saved("a.txt", "\n".join(answers), "cp1251"), "cp1251") == answers


def test_a_line_of_pairs_is_one_conversation_or_says_why_not(saved):
    pairs = [{"prompt": "a", "response": "b"}, {"prompt": "c", "response": "d"}]
    path = saved("pairs.jsonl", f"{json.dumps(pairs)}\n".encode() * 2)
    with pytest.raises(BadRow, match=r"data\.format=messages"):
        pairs_in(path)
    assert pairs_in(path, layout=Layout("messages")) == [("a", "b", "c", "d")] * 2
    pairs[0]["system"] = "s"
    path = saved("pairs.jsonl", f"{json.dumps(pairs)}\n".encode() * 2)
    assert pairs_in(path) == [("s", "a", "b", "c", "d")] * 2
