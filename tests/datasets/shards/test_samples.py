"""What `Shards` reads, beside what the `webdataset` package does, and what it makes of bad input."""

import io
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.shards import encoded, pack, picture, plain, read_by_webdataset, write_shards
from torchvision.transforms import Resize

import onecopy
from onecopy import ArgumentError, MissingError, OnecopyWarning, SampleError, Shards, StorageError


def many_fields(n):
    return {
        "left.PNG": picture(n + 100).convert("L"),
        "txt": f"caption ü {n}",
        "json": {"n": [n, 0.5], "none": None},
        "emb.npy": np.arange(6, dtype="f2").reshape(2, 3) * n,
        **({"wav": b"RIFF%d" % n, "bin": b""} if n % 2 else {}),
    }


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("warms", [False, True])
def test_samples_are_those_of_webdataset(tmp_path, suffix, warms):
    pattern = write_shards(tmp_path, suffix=suffix, more=many_fields)
    dataset, wanted = Shards(pattern), plain(read_by_webdataset(pattern))
    if warms:
        assert onecopy.warm(dataset).cached == 24
    assert [plain(dataset[i]) for i in range(-1, -25, -1)] == wanted[::-1]
    assert plain(list(dataset)) == wanted and onecopy.stats(dataset).cached == 24


_STEPS = st.sampled_from(["a", "A", "b", ".", ".", "/", "_", "__", "x.y", "é", " "])


@given(st.lists(st.lists(_STEPS, min_size=1, max_size=6).map("".join), max_size=8, unique_by=str.lower))
def test_members_group_by_webdatasets_rule(tmp_path_factory, names):
    names = ["__meta__/a.x", "__a.b__", "./d.1/k.Seg.X", "./d.1/k.x", "d/.x", *names]
    members = [(name, b"%d" % n) for n, name in enumerate(names) if not name.endswith("/")]
    path = pack(tmp_path_factory.mktemp("rule") / "s.tar", members)
    wanted = read_by_webdataset(path, decode=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", OnecopyWarning)
        assert list(Shards(path)) == wanted


@pytest.mark.parametrize("store", ["file", "pixels"])
def test_fields_make_a_tuple_and_each_image_is_resized(tmp_path, store):
    pattern = write_shards(tmp_path, more=many_fields)
    fields = ("webp;JPG;left.png", "left.png", "cls", "__key__", "__url__")
    dataset = Shards(pattern, fields, np.array, size=20, store=store)
    for ours, theirs in zip(dataset, read_by_webdataset(pattern), strict=True):
        first, second = (Resize(20)(theirs[name]) for name in ("jpg", "left.png"))
        shard = dataset.shards[theirs["cls"] // 8]
        assert plain(ours) == plain((np.array(first), second, theirs["cls"], theirs["__key__"], shard))


def test_a_sample_is_the_callers_own(tmp_path):
    dataset = Shards(write_shards(tmp_path, more=many_fields), "emb.npy json")
    before = plain(dataset[1])
    array, values = dataset[1]
    array += 1
    values["n"].clear()
    assert plain(dataset[1]) == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_member_is_unpickled(tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    np.save(objects := io.BytesIO(), np.array([Trap(tmp_path / "sprung")]))
    pickles = dict.fromkeys(("pkl", "pickle", "pyd", "pth", "npz"), trap)
    members = [*((f"a.{name}", data) for name, data in pickles.items()), ("b.npy", objects.getvalue())]
    dataset = Shards(pack(tmp_path / "s.tar", [*members, ("c.npy", trap)]))
    assert dataset[0] == dataset[0] == {"__key__": "a", **pickles}
    for index, name in [(1, "b.npy"), (2, "c.npy")]:
        with pytest.raises(SampleError, match=name):
            dataset[index]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("suffix", [".tar", ".tgz"])
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("b.png", encoded(1))], "key 'b' has no field 'cls', only 'png'"),
        ([("b.png", encoded(1)), ("b.cls", b"1"), ("b.CLS", b"2")], "key 'b' is repeated"),
        ([("b.png", encoded(1)[:99]), ("b.cls", b"1")], "'b.png'.*truncated"),
        ([("b.png", encoded(1)), ("b.cls", b"cat")], "'b.cls'.*invalid literal"),
    ],
    ids=["field", "repeat", "image", "label"],
)
def test_a_bad_sample_raises_or_is_substituted(tmp_path, suffix, members, message):
    first, last = ([(f"{key}.png", encoded(n)), (f"{key}.cls", b"%d" % n)] for key, n in [("a", 0), ("c", 2)])
    path = pack(tmp_path / f"s{suffix}", [*first, *members, *last])
    for use in (onecopy.warm, lambda dataset: dataset[1]):
        with pytest.raises(SampleError, match=f"sample 1, .*s{suffix}.*{message}.*substitute"):
            use(Shards(path, ("png", "cls")))
    dataset = Shards(path, ("png", "cls"), on_error="substitute")
    with pytest.warns(OnecopyWarning, match=message):
        stats = onecopy.warm(dataset)
        assert [label for _, label in dataset] == [0, 2, 2]
    assert (stats.total, stats.cached, stats.failed) == (3, 2, 1)


def test_a_field_that_no_sample_has_ends_warm_even_with_substitutes(tmp_path):
    with pytest.raises(SampleError, match="5 samples in a row.*no field 'jpeg', only 'cls', 'jpg'"):
        onecopy.warm(Shards(write_shards(tmp_path), ["jpeg"], on_error="substitute"))


def test_a_key_that_comes_again_is_another_sample_and_skipped_members_are_named(tmp_path):
    odd = [("README", b""), ("c.cls", "a.cls")]
    paths = [
        pack(tmp_path / "0.tar", [("a.cls", b"0"), ("b.cls", b"1"), *odd, ("a.cls", b"2")]),
        pack(tmp_path / "1.tar", []),
        pack(tmp_path / "2.tar", [("a.cls", b"3")]),
    ]
    with pytest.warns(OnecopyWarning) as caught:
        assert list(Shards([*paths, paths[2]], ["cls"])) == [(0,), (1,), (2,), (3,), (3,)]
    text = " ".join(str(warning.message) for warning in caught)
    assert all(word in text for word in ("'README'", "'c.cls'", "--sort=name` (1): 'a'", "1.tar"))
    with pytest.warns(OnecopyWarning), pytest.raises(MissingError, match="hold no sample.*allow_empty"):
        len(Shards(paths[1]))
    with pytest.warns(OnecopyWarning):
        assert onecopy.warm(Shards(paths[1], allow_empty=True)).total == 0


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_a_missing_or_cut_shard_is_an_error_whatever_on_error_says(tmp_path, suffix):
    pattern, shard = write_shards(tmp_path, suffix=suffix), Path(tmp_path, f"s-01{suffix}")
    whole = shard.read_bytes()
    for end in (0, 100, 1536, 2048, len(whole) // 2, len(whole.rstrip(b"\0")) - 3):
        shard.write_bytes(whole[:end])
        for use in (len, onecopy.warm, onecopy.MachineSampler):
            with pytest.raises(StorageError, match=f"s-01{suffix}' is cut short"):
                use(Shards(pattern, on_error="substitute"))
    shard.unlink()
    with pytest.raises(MissingError, match=f"s-01{suffix}' does not exist"):
        Shards(pattern, on_error="substitute")


@pytest.mark.parametrize(("start", "kind"), [(b"PK\3\4", "a zip"), (b"\x28\xb5\x2f\xfd", "Zstandard")])
def test_a_shard_of_another_format_is_named(tmp_path, start, kind):
    (tmp_path / "s.tar").write_bytes(start + bytes(2000))
    with pytest.raises(onecopy.UnsupportedError, match=f"s.tar.*{kind}"):
        len(Shards(tmp_path))


def test_a_rewritten_shard_gives_no_wrong_sample(tmp_path):
    path = pack(tmp_path / "s.tar", [("a.cls", b"1"), ("b.cls", b"2")])
    os.utime(path, (0, 0))
    before = Shards(path, ["cls"], on_error="substitute")
    assert before[0] == (1,)
    pack(path, [("a.cls", b"3"), ("b.cls", b"4")])
    assert list(Shards(path, ["cls"])) == [(3,), (4,)] and before[0] == (1,)
    with pytest.raises(StorageError, match="has changed"):
        before[1]


@pytest.mark.parametrize(
    "arguments", [{"fields": np.array}, {"fields": ()}, {"fields": ["a;"]}, {"target_transform": str}]
)
def test_bad_arguments_are_refused(tmp_path, arguments):
    with pytest.raises(ArgumentError, match="fields is"):
        Shards(tmp_path, **arguments)
