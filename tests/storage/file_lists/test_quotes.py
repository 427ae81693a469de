"""Quotation marks go where a writer of CSV has set them, and stay where they are part of a transcript."""

import csv

import pytest

from onecopy import read_file_list

SPEECH = ["It was late.", '"Come in," she said.', '"Thank you."', 'He called it "home."', '"And then', '""']
PLAIN = ["It was late.", '"Thank you."']


@pytest.mark.parametrize("separator", "|\t")
@pytest.mark.parametrize("texts", [SPEECH, PLAIN, SPEECH[2:3] * 150_000 + SPEECH[3:4]], ids=len)
def test_a_transcript_keeps_its_quotation_marks(tmp_path, separator, texts):
    rows = [(f"wavs/{number}.wav", text) for number, text in enumerate(texts)]
    (file := tmp_path / "list.txt").write_text("".join(f"{p}{separator}{t}{separator}{t}\n" for p, t in rows))
    assert read_file_list(file, label_column=1) == rows


@pytest.mark.parametrize("separator", "|\t,;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_writer_of_csv_has_quoted_comes_back(tmp_path, separator, quoting):
    rows = [(f'{number} "x".wav', text) for number, text in enumerate([*SPEECH, "a|b\tc,d;e"])]
    with open(file := tmp_path / "list.csv", "w", newline="") as stream:
        csv.writer(stream, delimiter=separator, quoting=quoting).writerows([("path", "text"), *rows])
    assert read_file_list(file) == rows


def test_a_spreadsheet_quotes_commas_between_tabs(tmp_path):
    (file := tmp_path / "list.tsv").write_text('a.jpg\t"tench, Tinca"\nb.jpg\tgoldfish\n')
    assert read_file_list(file) == [("a.jpg", "tench, Tinca"), ("b.jpg", "goldfish")]
