"""JSON and JSON Lines give their rows, or an error that says JSON."""

import json

import pandas as pd
import pytest

from onecopy import OnecopyError, read_file_list

ROWS = [("cats/é 1.jpg", 0), ("dogs/b.jpg", 1), ("dogs/c.jpg", 1)]
FRAME = pd.DataFrame(ROWS, columns=["file_name", "label"])
LINES = FRAME.to_json(orient="records", lines=True)


@pytest.fixture(params=["list.json", "list.txt"])
def read(request, tmp_path):
    def read(text, **options):
        (file := tmp_path / request.param).write_bytes(text if type(text) is bytes else text.encode())
        return list(read_file_list(file, **options))

    return read


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        "\ufeff# made by hand\r\n" + LINES.replace("\n", "\r\n\r\n"),
        "".join(json.dumps(row) + "\n" for row in ROWS),
        *(FRAME.to_json(orient=orient) for orient in ("records", "columns", "index", "values")),
        "\ufeff\n" + FRAME.to_json(orient="records", indent=2),
        json.dumps(FRAME.to_dict("list")),
        json.dumps(dict(ROWS), ensure_ascii=False),
        json.dumps({path: {"label": label, "size": [3, 4]} for path, label in ROWS}),
        json.dumps([["file_name", "label"], *ROWS]),
        json.dumps({"labels": ROWS}, indent=1),
    ],
)
def test_each_usual_layout_gives_the_rows(read, text):
    assert read(text) == ROWS


def test_keys_are_columns_in_any_order_and_may_be_absent(read):
    text = '{"wav": "a.wav", "n": 1, "text": "\\"Hi,\\" he said"}\n{"text": "No", "wav": "b.wav"}\n'
    assert repr(read(text, label_column=["n", "text"])) == repr(
        [("a.wav", (1.0, '"Hi," he said')), ("b.wav", (float("nan"), "No"))]
    )
    assert read('{"path": "a.jpg", "label": true}') == [("a.jpg", 1)]
    assert read('{"audio_filepath": "a.wav", "text": "Hi"}') == [("a.wav", "Hi")]
    assert read('["a.jpg", "b.jpg"]') == [("a.jpg", None), ("b.jpg", None)]
    assert read('[{"id": 7, "y": "cat"}]', path_column="id") == [("7", "cat")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES + '{"file_name": "d.jpg", \n', "line 4: not valid JSON"),
        ('[\n"a.jpg",\n"b.jpg"\n"c.jpg"]', "line 4: not valid JSON"),
        ("[('a.jpg', 1), ('b.jpg', 2)]", "line 1: not valid JSON"),
        ('["é.jpg"]'.encode("latin-1"), "JSON in UTF-8"),
        pytest.param("[" * 10_000 + '"a.jpg"', "JSON", id="deep"),
        (LINES + '{"file_name": "d.jpg", "label": [1, 2]}', "row 4.*JSON has a list.*'label'.*once"),
        ('[{"path": "a.jpg", "w": 1, "h": 2}]', "not clear which.*label_column"),
        ('{"images": [{"id": 1}], "annotations": [], "info": {}}', "JSON with no one table.*'images'"),
        ('{"cat": ["a.jpg"], "dog": ["b.jpg"]}', "JSON with no one table"),
        ("[3, 4]", "number where its JSON should have a path"),
        pytest.param('["a.jpg", 1]\n' * 600 + '["b.jpg", 1, 2]', "row 601.*more than the 2", id="ragged"),
        ("[]", "lists no files"),
    ],
)
def test_anything_else_is_refused(read, text, message):
    with pytest.raises(OnecopyError, match=message):
        read(text)


@pytest.mark.parametrize("labels", [["007", "1.10", "1.1"], ["1", "2", "hello"], ["true", "false"]])
def test_strings_stay_text(read, labels):
    rows = [(f"{number}.png", label) for number, label in enumerate(labels)]
    assert read(json.dumps(dict(rows))) == rows


@pytest.mark.parametrize("options", [{}, {"label_column": "label"}])
def test_labels_that_first_show_far_down_are_not_lost(read, options):
    rows = read('{"path": "a.jpg"}\n' * 600 + '{"path": "b.jpg", "label": 2}', **options)
    assert repr(rows[-2:]) == "[('a.jpg', nan), ('b.jpg', 2.0)]"
