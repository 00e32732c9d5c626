from orchestrator.workflows.report import make_report
from tests.support.folders import write_sweep


def test_a_range_is_drawn_by_size_and_a_grid_by_name(real_record, tmp_path):
    trials = [
        ({"train.lr": 1e-5 * 2**n, "lora.rank": (3, 77)[n % 2]}, "completed", [3, 1 + n / 10])
        for n in range(8)
    ]
    page = make_report([write_sweep(tmp_path / "sweep", real_record, trials)]).read_text()
    chart = page.partition("Learning rate against rank")[2].partition("</svg>")[0]
    assert "learning rate (log scale)" in chart and ">77</text>" in chart
    assert all(f"<title>Trial {number}: train.lr" in chart for number in range(8))
