from pathlib import Path

import pytest
from braceexpand import braceexpand
from support.servers import upload, web_server

from onecopy.errors import ArgumentError, MissingError, UnsupportedError
from onecopy.storage.options import NO_OPTIONS
from onecopy.storage.shards.patterns import find_shards


def found(shards):
    return list(map(str, find_shards(shards, NO_OPTIONS)))


@pytest.mark.parametrize(
    "pattern",
    ["{008..011}", "{9..11}", "{3..0}", "{0..10..5}", "{a..c}", "{a,b}-{0..1}", "{x{0..2},,y}", "{no}{1,2}"],
)
def test_braces_expand_as_for_webdataset(pattern):
    assert found(f"s{pattern}.tar") == list(braceexpand(f"s{pattern}.tar"))


@pytest.mark.parametrize("kind", ["folder", "http", "s3"])
def test_globs_and_folders_are_sorted_and_a_list_keeps_its_order(tmp_path, kind, request):
    for name in ("b.tar", "a.tar.gz", ".c.tar", "a.json", "in/d.tar", "in/deep/e.tar"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    if kind == "s3":
        upload(request.getfixturevalue("s3").url, "patterns", tmp_path)
    with web_server(tmp_path) as server:
        root = {"folder": tmp_path, "http": server.url, "s3": "s3://patterns"}[kind]
        for patterns, names in [
            ([""], "a.tar.gz b.tar"),
            (["in"], "in/d.tar"),
            (["*.tar"], "b.tar"),
            (["**/*.tar"], "b.tar in/d.tar in/deep/e.tar"),
            (["i*/[de].tar", "{b.tar,a.t*}"], "in/d.tar b.tar a.tar.gz"),
        ]:
            assert found(f"{root}/{each}" for each in patterns) == [f"{root}/{n}" for n in names.split()]
        with pytest.raises(MissingError, match=r"\*.tgz' matches no tar"):
            found([f"{root}/b.tar", f"{root}/*.tgz"])


@pytest.mark.parametrize(
    ("shards", "error", "message"),
    [
        ("s-{0..999999999999}.tar", ArgumentError, "more than 500,000"),
        ("{a{0..9999}{0..9999},b}.tar", ArgumentError, "more than 500,000"),
        ("{a,b}" * 5000, ArgumentError, "braces"),
        ("", ArgumentError, "empty"),
        ([], MissingError, "names no shard"),
        (None, UnsupportedError, "NoneType"),
        ("a.tar::b.tar", ArgumentError, "as a list"),
        ("pipe:curl -u me:SECRET x.tar", UnsupportedError, "pipe"),
        (Path("s3://me:SECRET@bucket/a.tar"), MissingError, "as a str"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_pattern_is_refused(shards, error, message):
    with pytest.raises(error, match=message) as caught:
        found(shards)
    assert "SECRET" not in str(caught.value)
