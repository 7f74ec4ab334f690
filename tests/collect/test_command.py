"""A password that is typed on the command line is not printed back."""

import pytest

from protorail_jax.cli import main

COMMAND = ["collect", "--out=estate"]


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ([*COMMAND, "vsphere://u:s3cret@/s3cret@host"], "arguments: vsphere://...@host."),
        ([*COMMAND, "--password=s3cret"], "arguments: --password."),
        ([*COMMAND, "--password", "s3cret"], "arguments: --password (a value)."),
        ([*COMMAND, "-ps3cret", "u:s3cret@host"], "arguments: -p (a value)."),
        (["vsphere://u:s3cret@host"], "vsphere://...@host"),
    ],
)
def test_an_unknown_argument_is_named_without_its_value(words, shown, capsys):
    with pytest.raises(SystemExit, match="2"):
        main.parse(["protorail", *words])
    error = capsys.readouterr().err
    assert shown in error and "s3cret" not in error
