import copy
import os
import pickle

import pytest
import yaml

from megatron_dhp import DHPError
from megatron_dhp.files import load_json, load_yaml, locate, read_lines, read_text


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
        places = [locate(document["other"], key) for key in ("x", "y", "absent")]
        assert places == [f"{path}:2", f"{path}:6", f"{path}:5"]
    assert yaml.safe_load(yaml.safe_dump(loaded)) == loaded


def test_json(saved):
    path = saved('\ufeff{"a": {"b": 1e9}}\r\n', "a.json")
    assert load_json(path) == {"a": {"b": 1e9}}
    assert locate(load_json(path)["a"], "b") == str(path)
    with pytest.raises(DHPError, match=r"a.json:2: not valid JSON"):
        load_json(saved('{"a": 1,\n"b"}', "a.json"))
    with pytest.raises(DHPError, match="'a' is given twice"):
        load_json(saved('{"a": 1, "a": 2}', "a.json"))


def test_lines_are_whole_across_blocks(saved):
    lines = ["北" * 400_000 + "\n", "x" * (2**21 - 1_200_003) + "\n", "\n", "open"]  # a CRLF straddles the second
    assert list(read_lines(saved("".join(lines).replace("\n", "\r\n")))) == lines


BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30))
CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
PAST_A_LIMIT = {
    "aliases": (load_yaml, BOMB, "a:6: .*100,000 values"),
    "merges": (load_yaml, MERGES, "100,000 values"),
    "a long text, repeated": (load_yaml, f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 500}]", "4 MiB"),
    "nested aliases": (load_yaml, CHAIN, "a:32: .*32 deep"),
    "a cycle": (load_yaml, "a: &a {b: *a}", "contains itself"),
    "nested YAML": (load_yaml, "[" * 33 + "]" * 33, "32 deep"),
    "YAML past Python's stack": (load_yaml, "- " * 5000, "32 deep"),
    "nested JSON": (load_json, "[" * 33 + "]" * 33, "32 deep"),
    "JSON past Python's stack": (load_json, "[" * 200_000, "32 deep"),
    "YAML digits": (load_yaml, "a: 0x" + "f" * 5000, "a:1: .*over 100 digits"),
    "JSON digits": (load_json, "1" * 5000, "digits"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_document_past_a_limit_is_refused(saved, case):
    load, text, message = PAST_A_LIMIT[case]
    with pytest.raises(DHPError, match=message):
        load(saved(text, "a"))


@pytest.mark.parametrize(("load", "mebibytes"), [(load_yaml, 4), (load_json, 256)])
def test_nesting_up_to_the_limit_is_read_and_a_huge_file_is_not(saved, load, mebibytes):
    path = saved("[" * 32 + "1" + "]" * 32)
    assert str(load(path)) == path.read_text()
    os.truncate(path, mebibytes * 2**20 + 1)
    with pytest.raises(DHPError, match=f"over the limit of {mebibytes} MiB"):
        load(path)
