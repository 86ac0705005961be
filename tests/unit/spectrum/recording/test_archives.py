import gzip
import tarfile
import zipfile

import numpy as np
import pytest
import sigmf

from radioscape.spectrum.recording import archives, open_recording, read_samples

TAR_MODES = {".sigmf": "w", ".sigmf.gz": "w:gz", ".sigmf.xz": "w:xz", ".sigmf.zip": None}


def write_archive(meta_path, suffix, names=("take/take",), member_suffixes=(".sigmf-data", ".sigmf-meta")):
    path = meta_path.with_name(f"packed{suffix}")
    mode = TAR_MODES[suffix]
    with tarfile.open(path, mode) if mode else zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive_file:
        for name in names:
            for member_suffix in member_suffixes:
                (archive_file.add if mode else archive_file.write)(
                    meta_path.with_suffix(member_suffix), name + member_suffix
                )
    return path


@pytest.mark.parametrize("suffix", TAR_MODES)
def test_archive_has_same_samples_as_pair(write_pair, samples, suffix):
    recording = open_recording(write_archive(write_pair(samples), suffix))
    np.testing.assert_array_equal(read_samples(recording), samples)
    np.testing.assert_array_equal(read_samples(recording, 3000, 10), samples[3000:3010])


def test_archive_from_sigmf_package_is_read(write_pair, samples, tmp_path):
    sigmf.fromfile(str(write_pair(samples))).archive(str(tmp_path / "reference.sigmf"))
    np.testing.assert_array_equal(read_samples(open_recording(tmp_path / "reference.sigmf")), samples)


@pytest.mark.parametrize(("suffix", "burst_samples"), [(".sigmf.gz", 500), (".sigmf.zip", 500), (".sigmf.xz", 100)])
def test_squelched_capture_is_within_expansion_limit(write_pair, samples, monkeypatch, suffix, burst_samples):
    monkeypatch.setattr(archives, "MIN_UNPACK_LIMIT_BYTES", 0)  # only the ratio applies, as for a long capture
    squelched_samples = np.zeros(1 << 20, np.complex64)
    squelched_samples[-burst_samples:] = samples[:burst_samples]
    path = write_archive(write_pair(squelched_samples), suffix)
    assert squelched_samples.nbytes > 600 * path.stat().st_size
    np.testing.assert_array_equal(read_samples(open_recording(path)), squelched_samples)


def test_first_of_several_recordings_is_read_with_warning(write_pair, samples):
    (warning,) = open_recording(write_archive(write_pair(samples), ".sigmf", ("b", "._a", "a"))).notices
    assert "'a.sigmf-meta', the first of its 2 recordings" in warning


@pytest.mark.parametrize("suffix", TAR_MODES)
def test_truncated_archive_is_rejected(write_pair, expect_error, samples, suffix):
    path = write_archive(write_pair(samples), suffix, member_suffixes=(".sigmf-meta", ".sigmf-data"))
    path.write_bytes(path.read_bytes()[:15_000])
    assert "truncated" in expect_error(path)


@pytest.mark.parametrize(
    ("member_suffix", "expected"), [(".sigmf-meta", "no data file"), (".sigmf-data", "no .sigmf-meta")]
)
def test_archive_with_incomplete_pair_is_rejected(write_pair, expect_error, samples, member_suffix, expected):
    assert expected in expect_error(write_archive(write_pair(samples), ".sigmf", member_suffixes=(member_suffix,)))


@pytest.mark.parametrize(
    ("name", "member_type", "size_bytes", "member_count", "expected"),
    [
        ("a.sigmf-data", tarfile.REGTYPE, 2**30, 1, "unpacks to more than the limit"),
        ("a.sigmf-meta", tarfile.REGTYPE, 300 << 20, 1, "metadata is larger than the limit"),
        ("a", tarfile.GNUTYPE_LONGNAME, 2**30, 1, "header in the archive is larger than the limit"),
        ("a", tarfile.REGTYPE, -512, 2, "damaged"),
        ("a", tarfile.DIRTYPE, 0, 10_001, "limit of 10,000 members"),
    ],
)
def test_tar_limits_are_enforced_from_headers(
    expect_error, tmp_path, name, member_type, size_bytes, member_count, expected
):
    info = tarfile.TarInfo(name)
    info.type = member_type
    info.size = size_bytes
    (path := tmp_path / "a.sigmf.gz").write_bytes(gzip.compress(info.tobuf(tarfile.GNU_FORMAT) * member_count, 1))
    assert expected in expect_error(path)


@pytest.mark.parametrize(
    ("method", "member_count", "expected"),
    [(zipfile.ZIP_BZIP2, 1, "method"), (zipfile.ZIP_STORED, 80, "directory is larger")],
)
def test_zip_with_unbounded_memory_use_is_rejected(expect_error, tmp_path, method, member_count, expected):
    with zipfile.ZipFile(path := tmp_path / "a.sigmf.zip", "w", method) as zip_file:
        for index in range(member_count):
            zip_file.writestr(f"{index:060000}", b"")
    assert expected in expect_error(path)
