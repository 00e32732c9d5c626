from orchestrator.workflows.report import make_report
from tests.orchestrator.reporting.planted import everywhere
from tests.support.cli import raysft

PRIVATE = "private-7f3a"


def test_a_copy_to_share_has_no_samples_hosts_or_paths(real_record, tmp_path, capsys):
    run, sweep = everywhere(PRIVATE, real_record, tmp_path)
    assert PRIVATE in make_report([run]).read_text()
    for folders in ([run], [sweep], [run, sweep, "--to", tmp_path]):
        result = raysft(capsys, "report", *folders, "--share")
        assert result.status == 0 and result.out.endswith("-shared.html\n")
        page = (tmp_path / result.out.strip()).read_text()
        assert "all_fields" in page and "<svg" in page
        assert PRIVATE not in page and str(tmp_path.parent) not in page
    page = (run / "report-shared.html").read_text()
    assert page.index("1 warning, left out") < page.index("<svg")
