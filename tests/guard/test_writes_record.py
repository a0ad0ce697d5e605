from dpdoctor.record.writes import LOG_NAME, DivertedWrite, Log, log_entry, read_log


def test_a_missing_folder_has_no_writes(tmp_path):
    assert read_log(str(tmp_path / "gone")) == Log()


def test_one_entry_a_path_and_torn_entries_are_skipped(tmp_path):
    torn = log_entry("write", "/torn")[:-5]
    entries = [
        log_entry("change", "/a", True),
        torn,
        log_entry("write", "/a"),
        log_entry("remove", "/a"),
        torn,
    ]
    (tmp_path / LOG_NAME).write_bytes(b"".join(entries))
    assert read_log(str(tmp_path)).diverted == [DivertedWrite("/a", "remove", True)]
