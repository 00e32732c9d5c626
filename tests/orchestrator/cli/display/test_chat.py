from orchestrator.cli.display.chat import showing


def test_an_answer_is_shown_as_it_grows_and_cannot_steer_the_terminal(capsys, monkeypatch):
    with showing(["adapter"]) as show:
        show("adapter", "one")
        assert capsys.readouterr().out == "one"
        show("adapter", "one \x1b[2J")
        assert capsys.readouterr().out == r" \x1b[2J"
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with showing(["adapter", "base"]) as show:
        show("adapter", "[red]left")
        show("base", "right\x07")
    lines = capsys.readouterr().out.splitlines()
    assert any("[red]left" in line and r"right\x07" in line for line in lines)
