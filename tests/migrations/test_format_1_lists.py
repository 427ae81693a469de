"""What the first release kept with `read_file_list`, today's code finds."""


def test_a_list_that_the_release_kept_is_found(run_first_release, run_today, tmp_path):
    (tmp_path / "list.txt").write_text("a.jpg 1\n")
    code = """
        import onecopy, sys
        print(list(onecopy.read_file_list("list.txt", keep=True, directory="kept")), "pyarrow" in sys.modules)
    """
    assert run_first_release(code, cwd=tmp_path) == "[('a.jpg', 1)] True\n"
    assert run_today(code, cwd=tmp_path) == "[('a.jpg', 1)] False\n"
