import copy
import os
import pickle

import pytest
import yaml

from megatron_dhp import DHPError
from megatron_dhp.files import atomic_write, check_keys, load_json, load_yaml, read_text, where


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(saved, encoding, newline):
    assert read_text(saved("é: 北\nb\n".replace("\n", newline).encode(encoding))) == "é: 北\nb\n"


def test_unreadable_files_are_named(saved, tmp_path):
    with pytest.raises(DHPError, match=r"cannot read .*absent"):
        read_text(tmp_path / "absent")
    with pytest.raises(DHPError, match="cannot read"):
        read_text(tmp_path)
    with pytest.raises(DHPError, match=r"a.yaml:2: byte 0xe9.*save the file as UTF-8"):
        read_text(saved("a\né: 1".encode("latin-1")))
    with pytest.raises(DHPError, match="NUL"):
        read_text(saved("a: 1".encode("utf-16-le")))


def test_yaml_scalars_mean_what_people_mean(saved):
    values = load_yaml(saved("[1e9, 1.5E3, -2e-3, 3.4e+7, 010, 09, 0x10, 1_000, 1:30, 2026-13-45, '1e9', 1e9x]"))
    assert values == [1e9, 1500.0, -0.002, 3.4e7, 10, 9, 16, 1000, "1:30", "2026-13-45", "1e9", "1e9x"]
    assert yaml.safe_load("1e9") == "1e9", "other users of PyYAML are unaffected"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", r"a.yaml:3: the key 'a' is given twice \(first on line 1\)"),
        ("a: 1\nb: c: d\n", "a.yaml:2: not valid YAML"),
        ("a:\n\tb: 1\n", "a.yaml:2: .*not tabs"),
        ("a:\xa01\nb: 2\n", "non-breaking space on line 1"),
        ("a: 1\nb: \x07\n", "a.yaml:2: .*control character"),
        ("a: !!python/name:os.getcwd\n", "a.yaml:1: not valid YAML"),
        ("a: !!int x\n", "a.yaml: not valid YAML"),
        ("{[1]: 2}", "a.yaml:1: not valid YAML"),
    ],
)
def test_bad_yaml_names_the_place(saved, text, message):
    with pytest.raises(DHPError, match=message):
        load_yaml(saved(text))


def test_mappings_know_their_lines_through_merges_and_copies(saved):
    path = saved("base: &base\n  x: 1\n  y: 2\nother:\n  <<: *base\n  y: 3\n")
    loaded = load_yaml(path)
    for document in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        assert document["other"] == {"x": 1, "y": 3}
        places = [where(document["other"], key) for key in ("x", "y", "absent")]
        assert places == [f"{path}:2", f"{path}:6", f"{path}:5"]
    assert yaml.safe_load(yaml.safe_dump(loaded)) == loaded


def test_misspelt_key_names_its_line_and_the_nearest_key(saved):
    document = load_yaml(saved("gpus: 1\nsped: 2\n"))
    check_keys(document, ["gpus", "sped", "name"], "a site")
    with pytest.raises(DHPError, match=r"a.yaml:2: unknown key 'sped' in a site; did you mean 'speed'"):
        check_keys(document, ["gpus", "speed"], "a site")
    with pytest.raises(DHPError, match="the keys are gpus"):
        check_keys({"zzz": 1}, ["gpus"], "a site")
    with pytest.raises(DHPError, match="a site must be a mapping"):
        check_keys([1], ["gpus"], "a site")


def test_json(saved):
    path = saved('\ufeff{"a": {"b": 1e9}}\r\n', "a.json")
    assert load_json(path) == {"a": {"b": 1e9}}
    assert where(load_json(path)["a"], "b") == str(path)
    with pytest.raises(DHPError, match=r"a.json:2: not valid JSON"):
        load_json(saved('{"a": 1,\n"b"}', "a.json"))
    with pytest.raises(DHPError, match="'a' is given twice"):
        load_json(saved('{"a": 1, "a": 2}', "a.json"))


def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new" / "out.txt"
    with atomic_write(path) as stream:
        stream.write("北\n")
    with pytest.raises(RuntimeError), atomic_write(path, "wb") as stream:
        stream.write(b"half")
        raise RuntimeError
    assert path.read_bytes() == "北\n".encode()
    assert os.listdir(path.parent) == ["out.txt"]


def test_write_keeps_links_and_permissions(saved, tmp_path):
    target = saved("old")
    target.chmod(0o600)
    link = tmp_path / "link"
    link.symlink_to(target)
    with atomic_write(link, "wb") as stream:
        stream.write(b"new")
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o600


def test_unwritable_path_is_a_user_error(saved, tmp_path):
    for path in (tmp_path, saved("x") / "below-a-file"):
        with pytest.raises(DHPError, match="cannot write"), atomic_write(path):
            pass
