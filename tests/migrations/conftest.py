import shutil
import sys
from functools import partial

import pytest
from PIL import Image
from support import ROOT, make_folder, release
from support.stored import COUNT


@pytest.fixture(scope="session")
def run_first_release(tmp_path_factory):
    """Runs a program with the release that writes format 1."""
    if sys.version_info[:3] == (3, 13, 0):
        pytest.skip(
            f"release {release.FIRST} cannot run on Python 3.13.0, whose Pickler takes no persistent_id"
        )
    source = release.unpack(release.FIRST, tmp_path_factory.mktemp("release"))
    return release.runner(source, prelude=release.CONSTANTS)


@pytest.fixture(scope="session")
def run_today():
    """Runs a program in the same way, with the code under test."""
    return release.runner(ROOT / "src")


@pytest.fixture(scope="session")
def _second_release_server(tmp_path_factory):
    source = release.unpack(release.SECOND, tmp_path_factory.mktemp("release"))
    if release.can_match_todays_extension():
        release.build_extension(source)
    with release.fork_server(source) as call:
        yield call


@pytest.fixture(scope="session")
def _todays_server():
    with release.fork_server(ROOT / "src") as call:
        yield call


@pytest.fixture
def second_release(_second_release_server, project):
    """Calls a function in a new process in the project, with the release that writes format 2."""
    return partial(_second_release_server, project)


@pytest.fixture
def today(_todays_server, project):
    """Calls a function in the same way, with the code under test."""
    return partial(_todays_server, project)


@pytest.fixture(scope="session")
def _data(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    paths = sorted(make_folder(data / "photos", each=COUNT // 3).glob("*/*.jpg"))
    (data / "masks").mkdir()
    for path in paths:
        Image.open(path).convert("L").point(lambda value: value // 64).save(data / f"masks/{path.stem}.png")
    rows = [(f"{path.parent.name}/{path.name}", path.parent.name) for path in paths]
    (data / "numbers.txt").write_text("".join(f"{path} {name[-1]}\n" for path, name in rows))
    (data / "names.csv").write_text("path,label\n" + "".join(f"{path},{name}\n" for path, name in rows))
    (data / "columns.csv").write_text(
        "id,name,day,weight\n"
        + "".join(f"{n},{path[:-4]},{n % 2},{n}.5\n" for n, (path, _) in enumerate(rows))
    )
    (data / "offset.txt").write_text("3")
    for form in ("zip", "tar", "gztar"):
        shutil.make_archive(data / "photos", form, data / "photos")
    shutil.make_archive(data / "outer", "tar", data, "photos")
    return data


@pytest.fixture
def project(_data, tmp_path):
    """A working directory whose `data` holds photos in three classes, with masks, lists and archives."""
    shutil.copytree(_data, tmp_path / "project/data")
    (tmp_path / "project/kept").mkdir()
    return tmp_path / "project"
