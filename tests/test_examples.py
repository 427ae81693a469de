import re

from support import ROOT, make_folder, run

EXAMPLES = ROOT / "examples"


def test_spawned_ranks_fill_the_parents_cache(folder):
    output = run(EXAMPLES / "spawned_ranks.py", folder)
    assert output.count(": 6 images") == 4
    assert "12 of 12 samples cached (2.4 MB)" in output


def test_ddp_ranks_train_from_one_cache(folder):
    output = run(EXAMPLES / "ddp_training.py", folder, ranks=2)
    assert re.search(r"epoch 0: loss \d\.\d+, 12 of 12 samples cached", output)
    assert "Every step is fused" in output


def test_unreadable_samples_are_substituted_and_counted():
    output = run(EXAMPLES / "large_arrays.py")
    assert len(re.findall(r"198 distinct samples, 198 of 200 samples cached \(.*\), 2 failed", output)) == 2


def test_ten_runs_read_the_source_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ONECOPY_DIR", str(tmp_path / "kept"))
    folders = [make_folder(tmp_path / name, 2, 5) for name in "ab"]
    lines = [run(EXAMPLES / "cross_validation.py", 0, *folders)]
    # Each run is a process of its own, forked to spare nine imports of torch.
    rest = """if True:
        import multiprocessing, runpy, sys
        main = runpy.run_path(sys.argv[1])["main"]
        for fold in range(1, 10):
            process = multiprocessing.get_context("fork").Process(target=main, args=(fold, sys.argv[2:]))
            process.start(), process.join()
    """
    lines += run("-c", rest, EXAMPLES / "cross_validation.py", *folders).splitlines(keepends=True)
    assert lines == [
        f"fold {fold}: found {20 if fold else 0} cached, trained on 18, validated on 2\n"
        for fold in range(10)
    ]


def test_ranks_read_one_compact_list_that_one_of_them_built():
    output = run(EXAMPLES / "huge_file_list.py", ranks=2)
    reports = re.findall(r"rank (\d), (\w+): read 2560 of 100000 rows, ([\d.]+) shared bytes", output)
    assert sorted(report[:2] for report in reports) == [
        (rank, dataset) for rank in "01" for dataset in ("HandMade", "Listed")
    ]
    assert all(float(size) <= 20 for *_, size in reports)
    first, second = re.findall(r"built by rank (\d)", output)
    assert first == second


def test_mosaics_read_each_photo_once(folder):
    assert run(EXAMPLES / "memoized_mosaics.py", folder).count("12 mosaics, from 12 cached photos") == 2


def test_the_index_links_every_example():
    linked = re.findall(r"\]\((\S+\.py)\)", (EXAMPLES / "README.md").read_text())
    assert {EXAMPLES / path for path in linked} == set(EXAMPLES.rglob("*.py"))
