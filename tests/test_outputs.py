import os
import resource

import pytest

from megatron_dhp import DHPError
from megatron_dhp.outputs import OWN_FILE, check_output, json_kind, write_output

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
