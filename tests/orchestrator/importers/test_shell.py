import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.importers.shell.script import Script


def last_command(text):
    script = Script(text, "job.sh")
    commands = [(command.words[1:], script.environment(command)) for command in script.commands()]
    return commands[-1]


def texts(text):
    return [word.unknown or word.text for word in last_command(text)[0]]


NAMES = st.sampled_from("ABC")
LETTERS = st.text("ab1=/.,:é-", min_size=1, max_size=3)
ANYTHING = st.text("a #;&|()<>*\n{}é", max_size=4)
REFERENCES = st.one_of(
    NAMES.map("${{{}}}".format),
    NAMES.map("${}/".format),
    st.builds("${{{}:-{}}}".format, st.sampled_from("AU"), LETTERS),
    st.builds("$(({} {} N))".format, st.integers(-20, 20), st.sampled_from("+-*/%")),
    st.builds("$(expr {} {} $N)".format, st.integers(0, 99), st.sampled_from(["/", "\\*", "-"])),
)
QUOTED = st.lists(ANYTHING | REFERENCES | st.sampled_from(['\\"', "\\$", "\\a", "'", "\\\n"]))
PIECES = st.one_of(
    LETTERS,
    REFERENCES,
    st.text('a $"\\#\n`', max_size=4).map("'{}'".format),
    QUOTED.map(lambda pieces: '"' + "".join(pieces) + '"'),
    st.sampled_from(["\\ ", "\\#", "\\'", "x#", "x\\\ny"]),
)
WORDS = st.lists(PIECES, min_size=1, max_size=3).map("".join)
ASSIGNMENTS = st.builds(
    "{}{}{}{}{}".format,
    st.sampled_from(["", "export "]),
    NAMES,
    st.sampled_from(["=", "+="]),
    WORDS,
    st.sampled_from(["\n", "; ", " # it's a comment\n", "\n\n"]),
)
GAPS = st.sampled_from([" ", "\t", " \\\n  ", " `# a comment` "])


@pytest.mark.skipif(shutil.which("bash") is None, reason="bash is the reference")
@given(st.lists(ASSIGNMENTS, max_size=4), st.lists(st.tuples(GAPS, WORDS), max_size=4))
def test_words_are_those_that_bash_passes(assignments, arguments):
    script = "set -f; A=; B='x  y'; C=c; N=3\n" + "".join(assignments)
    script += "printf '%s\\0' first" + "".join(gap + word for gap, word in arguments) + "\n"
    bash = [shutil.which("bash"), "--norc", "-c", script]
    passed = subprocess.run(bash, capture_output=True, check=True, env={}).stdout.decode()
    assert texts(script)[1:] == passed.split("\0")[:-1]


@given(st.lists(st.sampled_from([*"$(){}'\"`\\\n#;&|<>= a1@", "if ", "fi", "A=", "<<E", "&&"])))
def test_any_text_is_read_or_refused_with_its_line(pieces):
    try:
        commands = list(Script("".join(pieces), "job.sh").commands())
    except InputError as error:
        assert str(error).startswith("job.sh:")
    else:
        assert all(command.words for command in commands)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('A=(--x 1\n # no\n --y "2 3")\nA+=(--z)\nrun "${A[@]}" ${A[1]}', "--x|1|--y|2 3|--z|1"),
        ("cat <<'END' > f\nrun it's wrong\nEND\nrun a > log 2>&1 &", "a"),
        ("A=1\nA=2 run $A", "1"),
        ("A=1\n(A=2)\nrun $A", "1"),
        ("main() {\n  A=2\n  run $A\n}", "2"),
        ("export A=1 && cd x && B=2 && run $A $B", "1|2"),
        ("A=1\nif x; then A=2; else run $A; fi", "1"),
        ("A=1\nif x; then A=2; fi\nrun $A", "$A, which is set under a condition (line 2)"),
        ("A=1\n[ -d x ] && A=2\nrun $A", "$A, which is set under a condition (line 2)"),
        (
            "case $1 in a) A=1;; b) A=2;; esac\nrun $A",
            "$A, which is set under a condition (line 1)",
        ),
        ("for A in 1 2; do run $A; done", "$A, which changes with the loop"),
        (
            "A=$(nvidia-smi -L | wc -l)\nrun $((16 / A))",
            "$(nvidia-smi ...), which would have to run",
        ),
        ("run $1 ${2:-b}", "$1, which the script does not set|b"),
        ("run $((1 / 0))", "a $((...)) that is more than + - * / and %"),
    ],
)
def test_what_is_known_and_what_is_not(script, expected):
    assert "|".join(texts(script)) == expected


def test_only_exported_variables_reach_the_command():
    _, environment = last_command("A=1\nexport B=2\nC=3\nexport C\nD=4 other\nE=5 \\\nrun")
    assert {name: word.text for name, word in environment.items()} == {"B": "2", "C": "3", "E": "5"}


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("\nrun 'a", "job.sh:2: a ' is never closed"),
        ("run " + "$(" * 5000, "nested over 16"),
        ("(" * 5000, "nested over 16"),
        ("A=aaaa\n" + "A=$A$A\n" * 60, "expand to too much"),
        ("A=(a b)\n" + 'A+=("${A[@]}")\n' * 60, "expand to too much"),
    ],
    ids=range(5),
)
def test_limits(script, problem, monkeypatch):
    monkeypatch.setattr("orchestrator.importers.shell.expansion.MOST_EXPANDED", 2**16)
    with pytest.raises(InputError, match=problem):
        last_command(script)
