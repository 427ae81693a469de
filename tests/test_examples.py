import os
import re

from support import ROOT, make_folder, run

EXAMPLES = ROOT / "examples"


def test_a_spawned_ranks_fill_the_parents_cache(folder):
    output = run(EXAMPLES / "a_spawned_ranks.py", folder)
    assert output.count(": 6 images") == 4
    assert "12 of 12 samples cached (2.4 MB)" in output


def test_c_ddp_ranks_train_from_one_cache(folder):
    output = run(EXAMPLES / "c_imagenet.py", folder, ranks=2)
    assert re.search(r"epoch 0: loss \d\.\d+, 12 of 12 samples cached", output)
    assert "Every step is fused" in output


def test_d_unreadable_samples_are_substituted_and_counted():
    output = run(EXAMPLES / "d_large_arrays.py")
    assert len(re.findall(r"200 right samples, 198 of 200 samples cached \(.*\), 2 failed", output)) == 2


def test_e_ten_runs_read_the_source_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ONECOPY_DIR", str(tmp_path / "kept"))
    folders = [make_folder(tmp_path / name, 2, 5) for name in "ab"]
    lines = [run(EXAMPLES / "e_cross_validation.py", 0, *folders)]
    for path in tmp_path.rglob("*.jpg"):  # From here on, reading a file would be an error.
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    # Each run is a process of its own, forked to spare nine imports of torch.
    rest = """if True:
        import multiprocessing, runpy, sys
        main = runpy.run_path(sys.argv[1])["main"]
        for fold in range(1, 10):
            process = multiprocessing.get_context("fork").Process(target=main, args=(fold, sys.argv[2:]))
            process.start(), process.join()
    """
    lines += run("-c", rest, EXAMPLES / "e_cross_validation.py", *folders).splitlines(keepends=True)
    assert lines == [
        f"fold {fold}: found {20 if fold else 0} cached, trained on 18, validated on 2\n"
        for fold in range(10)
    ]
