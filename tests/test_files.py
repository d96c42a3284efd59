import copy
import os
import pickle
import resource

import pytest
import yaml

from megatron_dhp import DHPError
from megatron_dhp.files import (
    OWN_FILE,
    check_output,
    json_kind,
    load_json,
    load_yaml,
    locate,
    read_lines,
    read_text,
    write_output,
)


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


NOTE = json_kind("a note", lambda document: "note" in document)


def write(path, kind=NOTE, text='{"note": 2}', **options):
    with write_output(path, kind, **options) as stream:
        stream.write(text)


def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write(path := tmp_path / "new" / "out.json", text='{"note": "北"}')
    with pytest.raises(RuntimeError), write_output(path, NOTE, "wb") as stream:
        stream.write(b"half")
        raise RuntimeError
    assert path.read_bytes() == '{"note": "北"}'.encode()
    assert os.listdir(path.parent) == ["out.json"]


@pytest.mark.parametrize("content", [b'{"messages": []}', b'{"note": 1}\n{"note": 2}', b'["note"]', b"\x89PNG\0"])
def test_a_file_of_another_kind_is_left_alone(saved, content):
    with pytest.raises(DHPError, match="is not a note"):
        write(path := saved(content))
    assert path.read_bytes() == content


def test_a_log_is_known_by_its_first_line(saved):
    log = json_kind("a log", lambda document: "note" in document, lines=True)
    check_output(saved('{"note": 1}\n{"no'), log)
    with pytest.raises(DHPError, match="is not a log"):
        check_output(saved('{"text": 1}\n{"note": 1}'), log)


def test_an_input_is_never_replaced_under_any_name(saved, tmp_path):
    source = saved('{"note": 1}')
    (tmp_path / "soft").symlink_to(source)
    os.link(source, tmp_path / "hard")
    for name in (source.name, "soft", "hard", f"absent/../{source.name}"):
        with pytest.raises(DHPError, match="would overwrite the input"):
            write(tmp_path / name, inputs=[None, tmp_path / "absent", source])
    assert source.read_text() == '{"note": 1}'


@pytest.mark.parametrize("old", ["", '{"note": 1}'])
def test_an_earlier_output_is_replaced_and_keeps_links_and_permissions(saved, tmp_path, old):
    target, link = saved(old), tmp_path / "link"
    target.chmod(0o640)
    link.symlink_to(target)
    write(link)
    assert link.is_symlink() and target.read_text() == '{"note": 2}' and target.stat().st_mode & 0o777 == 0o640


def test_what_is_made_from_a_private_file_is_private_from_the_start(saved, tmp_path):
    source = saved("secret")
    source.chmod(0o400)
    with write_output(tmp_path / "index", OWN_FILE, as_private_as=source) as stream:
        assert os.fstat(stream.fileno()).st_mode & 0o777 == 0o600
    assert (tmp_path / "index").stat().st_mode & 0o777 == 0o600


def test_an_unusable_path_is_refused_before_any_work(saved, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for path, reason in [
        (tmp_path, "is a folder"),
        (f"{tmp_path}/new/", "is a folder"),
        (saved("x") / "below" / "file", "a.yaml is not a folder"),
        (tmp_path / ("n" * 300), "too long"),
        (tmp_path / "loop", "symbolic links"),
        ("", "name a file"),
    ]:
        with pytest.raises(DHPError, match=f"cannot write .*{reason}"):
            check_output(path, NOTE)


def test_a_full_disk_gets_one_line_and_keeps_the_old_file(saved):
    with pytest.raises(DHPError, match=r"^cannot write /dev/full: No space left on device; free some space"):
        write("/dev/full")
    path, limits = saved('{"note": 1}'), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(DHPError, match=r"^cannot write .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
        try:
            write(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == '{"note": 1}' and os.listdir(path.parent) == [path.name]


def test_a_pipe_is_written_to():
    reader, writer = os.pipe()
    write(f"/dev/fd/{writer}")
    os.close(writer)
    with open(reader) as received:
        assert received.read() == '{"note": 2}'
