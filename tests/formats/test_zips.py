"""Reading zip archives, with the standard library as the judge."""

import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpttool import CkptError
from ckpttool.adapter import MemorySource
from ckpttool.formats.codecs.zips import Archive

NAMES = st.text(st.characters(categories=["L", "N"]), min_size=1, max_size=9)


def _zip(members, method=zipfile.ZIP_STORED, comment=b"", zip64=False):
    file = io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        if zip64:
            patch.setattr(zipfile, "ZIP64_LIMIT", -1)
        with zipfile.ZipFile(file, "w", method) as archive:
            archive.comment = comment
            for name, content in members.items():
                archive.writestr(name, content)
    return file.getvalue()


@given(
    st.dictionaries(NAMES, st.binary(max_size=40), max_size=50),
    st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    st.sampled_from([0, 1, 60, 76, 77, 65535]),
    st.booleans(),
    st.integers(0, 9),
)
def test_members_are_those_that_were_written(members, method, comment, zip64, before):
    data = _zip(members, method, b"c" * comment, zip64)
    archive = Archive(MemorySource(bytes(before) + data + b"after"), before, before + len(data))
    assert {name: archive.read(name) for name in archive.entries} == members


@pytest.mark.parametrize("zip64", [False, True])
def test_a_changed_byte_is_an_error_or_changes_no_content(zip64):
    members = {"first": b"one" * 9, "second": b"two"}
    data = _zip(members, zip64=zip64)
    for place in range(len(data)):
        for mask in 1, 0xFF:
            changed = bytes([*data[:place], data[place] ^ mask, *data[place + 1 :]])
            try:
                archive = Archive(MemorySource(changed))
                assert {name: archive.read(name) for name in members} == members
            except CkptError:
                pass


def test_an_archive_that_is_cut_anywhere_is_refused():
    data = _zip({"first": b"one"})
    for length in range(len(data)):
        with pytest.raises(CkptError, match="cut short"):
            Archive(MemorySource(data[:length]))
