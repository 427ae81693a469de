"""What the first release stored with `once`, `share` and `read_file_list`, today's code reads."""

import pytest

# Both sides run this. A function's key is its code, so it logs its builds without naming the log.
PROGRAM = """
    import collections, os, sys
    import numpy as np, pandas as pd, torch
    import onecopy
    from onecopy import SharedList, read_file_list
    from PIL import Image

    os.environ["ONECOPY_DIR"] = "kept"

    def values():
        return {
            "frame": pd.DataFrame({"path": [f"{i}.jpg" for i in range(600)], "label": np.arange(600)}),
            "rows": [(f"{i}.jpg", i % 3) for i in range(600)],
            "rich": [(np.full(3, i), torch.tensor([i]), Image.new("L", (2, 2), i)) for i in range(200)] * 3,
            "table": collections.defaultdict(list, {i: [i] for i in range(600)}),
            "array": np.arange(9000.0),
            "objects": np.array([f"{i}" for i in range(600)], object),
            "tensor": torch.arange(9000).bfloat16(),
        }

    def check(found):
        expected = values()
        assert found["frame"].values.tolist() == expected["frame"].values.tolist()
        assert found["rows"] == expected["rows"] and found["table"] == expected["table"]
        assert found["table"][-1] == []
        array, tensor, image = found["rich"][7]
        assert (array.tolist(), tensor.tolist(), image.getpixel((1, 1))) == ([7] * 3, [7], 7)
        assert all(np.array_equal(found[name], expected[name]) for name in ("array", "objects"))
        assert torch.equal(found["tensor"], expected["tensor"])

    @onecopy.once(keep=True)
    def plain():
        print("built")
        return values()

    @onecopy.once(keep=True, version=2)
    def already_shared(path):
        print("built")
        rows = read_file_list(path)
        assert isinstance(rows, SharedList)
        return onecopy.share(values()), rows

    @onecopy.once(keep=True)
    def by_shared_argument(rows, array):
        print("built")
        return len(rows) + len(array)

    class Index:
        def __init__(self, count):
            print("built")
            self.rows = list(range(count))

    check(plain())
    shared, rows = already_shared("list.csv")
    check(shared)
    assert rows == read_file_list("list.csv", keep=True) == [("a.jpg", 0), ("b.jpg", 1)]
    assert by_shared_argument(shared["rows"], shared["array"]) == 9600
    assert onecopy.once(Index, keep=True)(600).rows == list(range(600))
    assert all(type(plain()[name]).__name__.startswith("Shared") for name in values())
    if not os.path.exists("saved.pt"):
        torch.save(dict(shared), "saved.pt")
    check(torch.load("saved.pt", weights_only=False))
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "list.csv").write_text("path,label\na.jpg,0\nb.jpg,1\n")
    return tmp_path


def test_kept_results_and_saved_values_are_read_and_not_built_again(project, run_first_release, run_today):
    assert run_first_release(PROGRAM, cwd=project) == "built\n" * 4
    kept = sorted(project.rglob("*.kept"))
    assert run_today(PROGRAM, cwd=project) == ""
    assert sorted(project.rglob("*.kept")) == kept and len(kept) == 5


DATASETS = """
    import os, pandas, onecopy
    from torchvision import datasets, transforms

    os.environ["ONECOPY_DIR"] = "kept"

    @onecopy.once(keep=True)
    def build(root):
        print("built")
        resize = transforms.Resize((5, 5))
        ours, stock = onecopy.ImageFolder(root, resize, keep=True), datasets.ImageFolder(root, resize)
        return ours, stock, pandas.DataFrame(list(ours.samples) * 50, columns=["path", "label"])

    ours, stock, frame = build("photos")
    assert isinstance(ours, onecopy.ImageFolder) and ours.classes == stock.classes and len(frame) == 600
    print("cached", onecopy.stats(ours).cached)
    assert [(image.tobytes(), label) for image, label in ours] == [(i.tobytes(), n) for i, n in stock]
    assert list(frame["label"][:12]) == list(ours.targets) == stock.targets
"""


def test_a_kept_image_folder_is_not_built_or_filled_again(tmp_path, folder, run_first_release, run_today):
    assert run_first_release(DATASETS, cwd=tmp_path) == "built\ncached 0\n"
    assert [run_today(DATASETS, cwd=tmp_path) for _ in range(2)] == ["cached 12\n"] * 2
