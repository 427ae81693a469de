"""What a release kept of a list is found, and gives the labels of today's rules."""

import pytest
from support import make_folder

READ = """
    import onecopy, sys
    rows = onecopy.read_file_list("list.txt", keep=True, directory="kept")
    print(list(rows.column(1)), "parsed" if "pyarrow" in sys.modules else "found")
"""


@pytest.mark.parametrize(("label", "printed"), [("1", "[1]"), ("cat", "['cat']"), ("", "[None]")])
def test_a_list_that_the_release_kept_is_found(run_first_release, run_today, tmp_path, label, printed):
    (tmp_path / "list.txt").write_text(f"a.jpg {label}\n")
    assert run_first_release(READ, cwd=tmp_path) == f"{printed} parsed\n"
    assert run_today(READ, cwd=tmp_path) == f"{printed} found\n"


@pytest.mark.parametrize(("label", "number"), [("2.50", 2.5), ("True", 1)])
def test_one_with_numbers_as_text_is_replaced(run_first_release, run_today, tmp_path, label, number):
    (tmp_path / "list.txt").write_text(f"a.jpg {label}\n")
    assert run_first_release(READ, cwd=tmp_path) == f"['{label}'] parsed\n"
    assert run_today(READ, cwd=tmp_path) == f"[{number}] parsed\n"
    assert run_today(READ, cwd=tmp_path) == f"[{number}] found\n"
    assert len(list(tmp_path.glob("kept/*/*.kept"))) == 1


@pytest.mark.parametrize(("label", "number"), [("2.50", 2.5), ("True", 1)])
def test_the_images_of_such_a_list_are_found(run_first_release, run_today, tmp_path, label, number):
    make_folder(tmp_path / "photos")
    paths = sorted(path.relative_to(tmp_path) for path in tmp_path.rglob("*.jpg"))
    (tmp_path / "list.txt").write_text("".join(f"{path} {label}\n" for path in paths))
    code = """
        from onecopy import ImageList, stats
        for size, chooses in (8, None), (9, lambda path: "class1" in path):
            images = ImageList("list.txt", is_valid_file=chooses, size=size, keep=True, directory="kept")
            print(stats(images).cached, {label for _, label in images})
    """
    assert run_first_release(code, cwd=tmp_path) == f"0 {{'{label}'}}\n" * 2
    assert run_today(code, cwd=tmp_path) == f"12 {{{number}}}\n4 {{{number}}}\n"


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ('{"file_name": "a.png", "label": 1}\n' * 3, "[1, 1, 1]"),
        ('a.wav|Yes.\nb.wav|"No," he said.\nc.wav|So.\n', """['Yes.', '"No," he said.', 'So.']"""),
        ('a.wav|Yes.\nb.wav|"No."\nc.wav|So.\n', """['Yes.', '"No."', 'So.']"""),
        ("# made by prep.py\na.jpg\n", "[None]"),
    ],
)
def test_one_that_may_have_been_misread_is_read_anew(run_first_release, run_today, tmp_path, text, labels):
    (tmp_path / "list.txt").write_text(text)
    assert run_first_release(READ, cwd=tmp_path) != f"{labels} parsed\n"
    assert run_today(READ, cwd=tmp_path) == f"{labels} parsed\n"
    assert len(list(tmp_path.glob("kept/*/*.kept"))) == 1


@pytest.mark.parametrize("text", ['"path","label"\r\n"a.jpg","cat, wild"\r\n', "a #1.jpg\tcat, wild\n"])
def test_one_with_harmless_quotes_or_signs_is_found(run_first_release, run_today, tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    assert run_first_release(READ, cwd=tmp_path) == "['cat, wild'] parsed\n"
    assert run_today(READ, cwd=tmp_path) == "['cat, wild'] found\n"
