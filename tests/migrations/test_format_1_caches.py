"""What the first release kept or saved with `cache`, today's code opens whole."""

from support import make_folder

RELEASED = """
    import os, sys, torch, onecopy
    from support import Photos, Values
    from torch.utils.data import ConcatDataset, Subset
    from torchvision import datasets, transforms as T

    class Wrapper:
        def __init__(self, base): self.base = base
        def __len__(self): return len(self.base)
        def __getitem__(self, index): return self.base[index][1], index

    def cache(source, name, **options):
        return onecopy.cache(source, name, keep=True, directory="kept", **options)

    crop = T.Compose([T.Resize(20), T.RandomCrop(8), T.ToTensor()])
    made = {
        "whole": cache(Photos(None), "whole"),
        "split": cache(Subset(Photos(crop), range(12)), "split", version=3),
        "floats": cache(Photos(T.Compose([T.Resize(8), T.ToTensor()])), "floats"),
        "frozen": cache(Photos(lambda image: {"x": torch.rand(2)}), "frozen", allow_random=True),
        "twins": cache(ConcatDataset([Values(range(9)), Values(range(9))]), "twins"),
        "folder": cache(datasets.ImageFolder("photos", crop, str), "folder"),
        "around ours": cache(Wrapper(onecopy.ImageFolder("photos")), "ours"),
        "around cache": cache(Wrapper(onecopy.cache(Photos(None), "inner")), "around"),
    }
    saved = ["whole", "split", "floats", "twins"]
    if sys.argv[1] == "write":
        for dataset in made.values():
            list(dataset)
        torch.save([made[name] for name in saved] + [made["split"].with_transform(None)], "saved.pt")
    else:
        empty = [name for name, each in made.items() if onecopy.stats(each).cached < len(each)]
        assert not empty, empty
        *loaded, bare = torch.load("saved.pt", weights_only=False)
        assert [onecopy.stats(each).cached for each in loaded] == [12, 12, 12, 18]
        for each in (made["split"], loaded[1]):
            assert each[1][0].shape == (3, 8, 8) and len({each[1][0].sum().item() for _ in range(20)}) > 1
        assert made["floats"][1][0].equal(loaded[2][1][0]) and bare[1][0].height == 20
"""


def test_what_the_release_kept_and_saved_opens_whole(tmp_path, run_first_release, run_today):
    make_folder(tmp_path / "photos")
    run_first_release(RELEASED, "write", cwd=tmp_path)
    kept = sorted(tmp_path.rglob("*.kept"))
    for _ in range(2):
        run_today(RELEASED, "read", cwd=tmp_path)
    assert sorted(tmp_path.rglob("*.kept")) == kept
