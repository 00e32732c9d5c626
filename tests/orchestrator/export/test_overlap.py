from tests.support.cli import raysft


def test_no_export_lands_on_what_a_run_needs(trained, capsys, tmp_path):
    first = trained("name=a", noise=0)
    assert raysft(capsys, "export", first.folder, "--merge").status == 0
    merged = first.folder / "merged"
    (alias := tmp_path / "alias").symlink_to(merged)
    (links := tmp_path / "links").mkdir()
    for file in merged.iterdir():
        (links / file.name).symlink_to(file)
    second = trained("name=b", f"model.path={links}", noise=0)
    before = {file: file.read_bytes() for file in merged.iterdir()}

    def refusal(run, *arguments):
        result = raysft(capsys, "export", run.folder, *arguments)
        assert result.status == 2
        return result.err

    for target in (merged, alias, links, links / "inner", first.folder):
        assert "model.path" in refusal(second, "--to", target)
        assert "model.path" in refusal(second, "--merge", "--to", target)
    assert f"model.path of {second.folder}" in refusal(first, "--merge", "model.dtype=float16")
    for inner in ("adapter/new", "checkpoints/step-000009", "tokens/new", "model"):
        assert "that run needs" in refusal(second, "--to", second.folder / inner)
        assert "that run needs" in refusal(second, "--to", first.folder / inner)
    assert "holds the run itself" in refusal(second, "--to", tmp_path)
    (second.folder / "merged").symlink_to(merged)
    assert "model.path" in refusal(second, "--merge")
    assert {file: file.read_bytes() for file in merged.iterdir()} == before
    assert raysft(capsys, "export", second.folder).status == 0


def test_a_base_that_has_moved_is_known_by_its_weights(trained, capsys, tmp_path):
    first = trained("name=a", noise=0)
    assert raysft(capsys, "export", first.folder, "--merge", "--to", tmp_path / "m").status == 0
    second = trained("name=b", f"model.path={tmp_path / 'm'}", noise=0)
    moved = (tmp_path / "m").rename(tmp_path / "moved")
    for run in (second, first):
        refused = raysft(capsys, "export", run.folder, "--to", moved)
        assert refused.status == 2 and f"holds the base of {second.folder}" in refused.err
    for _ in range(2):  # Its own merged model is no base.
        again = raysft(capsys, "export", second.folder, "--merge", f"model.path={moved}")
        assert again.status == 0
