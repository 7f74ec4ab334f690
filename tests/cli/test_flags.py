"""What all commands do with their flags and their errors."""

import shlex

import pytest

from protorail_jax.cli import main


def test_a_tilde_after_the_equals_sign_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    words = ["recommend", "--checkpoint=~", "--out=~/rates.csv", "--previous=~old.csv"]
    flags = main.parse(["protorail", *words])
    assert (flags.checkpoint, flags.out, flags.previous) == (tmp_path, tmp_path / "rates.csv", "~old.csv")


def test_train_takes_its_policy_under_either_name():
    for words, policy in ((["--policy=vpa"], "vpa"), (["--policies=protorail_paper"], "protorail_paper")):
        assert main.parse(["protorail", "train", *words]).policy == policy


@pytest.mark.parametrize(
    ("name", "rows", "finding"),
    [
        ("short.csv", "a,2025-01-01T00:00Z,0.5,2", "too little history"),
        ("large.csv", "a,2025-01-01T00:00Z,0.5,64", "more than a host's 48"),
        ("\x1b[2J.csv", "a,2025-01-01T00:00Z,-1,2", "is negative"),
    ],
)
def test_train_refuses_in_one_plain_line(name, rows, finding, tmp_path, capsys):
    (tmp_path / name).write_text(f"vm_id,timestamp,cpu_peak,vcpus\n{rows}\n")
    with pytest.raises(SystemExit) as stop:
        main.main(
            main.parse(["protorail", "train", f"--data={tmp_path / name}", f"--out={tmp_path / 'out'}"])
        )
    error = capsys.readouterr().err
    assert stop.value.code == 2 and finding in error and error.removesuffix("\n").isprintable()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", main.COMMANDS)
def test_help_opens_with_an_example_that_parses_and_the_everyday_flags(command, capsys):
    with pytest.raises(SystemExit):
        main.parse(["protorail", command, "--help"])
    opening, rest = capsys.readouterr().out.split("\noptions:\n")
    example = opening.split("Example:\n")[1].split("\n\n")[0]
    assert main.parse(shlex.split(example)).command == command
    assert "  --out " in opening and "  --out " not in rest and "--w1" not in opening
