"""Which files the arguments of `encoderq run` name."""

import pytest

from encoderq import EncoderqError
from encoderq_ops.bulk.folder.inputs import InputFinder
from encoderq_ops.bulk.folder.stores import Location
from tests.support.runs import save

FILES = ["a.txt", "b.bin", "_c.txt", "x/d.txt.gz", "x/y/e.txt", ".git/f.txt", "out/g.txt"]


@pytest.fixture
def finder(tmp_path, monkeypatch):
    for name in FILES:
        save(tmp_path / "in" / name, "a")
    monkeypatch.chdir(tmp_path)
    return InputFinder([".txt"], Location.parse("in/x/../out"), ".npy")


@pytest.mark.parametrize(
    ("argument", "names"),
    [
        ("in/", "a x/d x/y/e"),
        ("in/*", "a b x/d x/y/e"),
        ("in/**", "a b x/d x/y/e"),
        ("in/**/*.txt", "a x/y/e"),
        ("in/**.txt", "a"),
        ("in/*/*/?.txt", "x/y/e"),
        ("in/**/y", "x/y/e"),
        ("in/_*", "_c"),
        ("in/out", "g"),
        ("in/b.bin", "b"),
    ],
)
def test_an_argument_names_its_files(finder, argument, names):
    assert [x.name for x in finder.find([argument], ())] == [f"{x}.npy" for x in names.split()]


def test_what_is_left_out_is_counted(finder):
    finder.find(["in"], ())
    assert finder.left_out == {".bin": 1, "starting with . or _": 2}
    with pytest.raises(EncoderqError, match="nothing matches"):
        finder.find(["in/*/*.csv"], ())


def test_links_are_followed_but_not_in_circles(finder, tmp_path):
    (links := tmp_path / "links").mkdir()
    for name, target in {"again": links, "y": "../in/x/y", "z.txt": "../in/a.txt"}.items():
        (links / name).symlink_to(target)
    found = finder.find(["links"], ())
    assert [(x.name, x.size) for x in found] == [("y/e.npy", 1), ("z.npy", 1)]
    assert found[1].changed_at == str((tmp_path / "in" / "a.txt").stat().st_mtime)


def test_a_folder_that_cannot_be_listed_is_named_and_stops_no_other(finder, monkeypatch):
    def children(folder, real=Location.children):
        if folder.path.endswith("/y"):
            raise PermissionError("denied")
        return real(folder)

    monkeypatch.setattr(Location, "children", children)
    assert [x.name for x in finder.find(["in"], ())] == ["a.npy", "x/d.npy"]
    assert [x.endswith("in/x/y: denied") for x in finder.errors] == [True]
