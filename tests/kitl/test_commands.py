"""`train` with feedback: a person at a pseudo-terminal, the log, and its replay."""

import contextlib
import json
import os
import select
import signal
import sys
import threading

import pandas as pd
import pytest

from protorail_jax.cli import main
from protorail_jax.core.errors import InputError
from protorail_jax.evaluation.policies import named_policies
from protorail_jax.kitl import log
from protorail_jax.kitl.dialogue import Labels
from protorail_jax.kitl.presenting import describe, sparkline
from protorail_jax.kitl.session import Session
from protorail_jax.kitl.terminal import Terminal
from protorail_jax.settings import ExpertOptions, ModelOptions, QueryOptions, RiskOptions

pytestmark = pytest.mark.slow
DATA = ("--synthetic_vms=60", "--synthetic_days=8")


def protorail(*words):
    flags = main.parse(["protorail", *map(str, words)])
    execute, settings, *_ = main.COMMANDS[flags.command]
    execute(settings.of(main.given(flags, *settings.records().values())), flags)


def train(out, *flags):
    protorail("train", *DATA, "--policy=protorail_paper", f"--out={out}", *flags)
    return out


def recommended(out):
    protorail("recommend", *DATA, f"--checkpoint={out / 'checkpoint'}", f"--out={out / 'rates.csv'}")
    return pd.read_csv(out / "rates.csv")


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@contextlib.contextmanager
def typing(*keys):
    """Yields the screen of a pseudo-terminal on stdin and stderr. A thread types at each prompt."""
    master, slave = pytest.importorskip("pty").openpty()
    screen, over, waiting = bytearray(), threading.Event(), [*keys]

    def person():
        answered = 0
        while (ready := select.select([master], [], [], 0.02)[0]) or not over.is_set():
            screen.extend(os.read(master, 4096) if ready else b"")
            if screen.count(b"input: ") > answered and not ready:
                answered, key = answered + 1, waiting.pop(0) if waiting else b"\x04"
                if key == b"\x03":  # the terminal is not this process's own, so it sends no signal itself
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                else:
                    os.write(master, key)

    thread, handler = (
        threading.Thread(target=person),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with (
        os.fdopen(slave, encoding="utf-8") as reading,
        os.fdopen(os.dup(slave), "w", encoding="utf-8") as writing,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stdin", reading)
        patch.setattr(sys, "stderr", writing)
        thread.start()
        try:
            yield screen
        finally:
            over.set()
            thread.join()
            signal.signal(signal.SIGINT, handler)
    os.close(master)


@pytest.fixture(scope="module")
def scripted_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("scripted"), "--expert=scripted")


def test_a_replay_gives_the_same_recommendations(scripted_run, tmp_path):
    logged = scripted_run / log.FILE_NAME
    assert {entry["by"] for entry in entries(logged)} == {"scripted"}
    replay = train(tmp_path / "replay", f"--feedback={logged}")
    pd.testing.assert_frame_equal(recommended(replay), recommended(scripted_run), check_exact=True)
    assert (replay / log.FILE_NAME).read_bytes() == logged.read_bytes()
    assert not recommended(train(tmp_path / "plain"))["rate"].equals(recommended(replay)["rate"])


def test_a_person_answers_is_interrupted_and_goes_on_later(tmp_path):
    with typing(b"help\n", b"mrege \xff\n", b"merge 4 1; name 1 [b]web\n", b"1 = -1\n", b"\x03") as screen:
        train(tmp_path, "--expert=terminal", "--seeds=3")
    shown, path = screen.decode(errors="replace"), tmp_path / log.FILE_NAME
    for text in (
        "1 seed, not 3",
        "█",
        "VMs",
        "service-",
        "under-reserved",
        "split 2 ",
        "Try again",
        "([b]web)",
    ):
        assert text in shown
    assert "\x1b" not in shown  # no bar was drawn over the dialogue
    first = entries(path)
    assert [entry["answer"] for entry in first] == ["merge 4 1; name 1 [b]web", "1 = -1"]
    assert "[b]web" in (tmp_path / "checkpoint" / "manifest.json").read_text()

    with typing(b"split 2\n", b"\n") as screen:
        train(tmp_path, "--expert=terminal", f"--feedback={path}")
    assert b"Query 2" not in screen and b"Query 3" in screen and b"No more queries" in screen
    assert entries(path)[:2] == first
    assert [entry["answer"] for entry in entries(path)[2:]] == ["split 2", "skip"]
    assert [file.name for file in tmp_path.glob("*.jsonl")] == [log.FILE_NAME]


def test_answers_are_acknowledged_and_undone_without_a_trace(tmp_path):
    kept = b"vm synthetic-07 = -1\n", b"name 2 night\n"
    everything = b"merge 0 1; merge 0 2; merge 0 3; merge 0 4; merge 0 5\n"
    with typing(b"undo\n", everything, b"undo\n", kept[0], b"1 = -1\n", b"undo\n", kept[1], b"\n") as screen:
        undone = train(tmp_path / "undone", "--expert=terminal", "--query_budget=2")
    shown = screen.decode()
    for text in (
        "no answer to take back",
        "P5 is merged into P0; P0 has",
        "synthetic-07: the model fits",
        "with no answers",
    ):
        assert text in shown
    assert shown.count("harms validation") == 1 and shown.count("That was the last query") == 2
    assert [entry["answer"] for entry in entries(undone / log.FILE_NAME)][1::3] == ["undo", "undo"]

    with typing(*kept):
        direct = train(tmp_path / "direct", "--expert=terminal", "--query_budget=2")
    replay = train(tmp_path / "replay", f"--feedback={undone / log.FILE_NAME}")
    for out in (undone, replay):
        pd.testing.assert_frame_equal(recommended(out), recommended(direct), check_exact=True)
        assert (out / "curves.csv").read_text() == (direct / "curves.csv").read_text()


def test_after_stop_nobody_is_asked_again(query):
    terminal = Terminal()
    with typing(b"stop\n", b"1 = 1\n") as screen:
        assert terminal(query) is None and terminal(query._replace(seed=1)) is None
    assert screen.count(b"input: ") == 1


def test_names_from_the_data_cannot_steer_the_terminal(query):
    text = describe(query, sparkline, Labels(["a\x1b[2J", "b", "c\rd"], ["s\x07", "", ""]))
    assert all(line.isprintable() for line in text.split("\n")) and "a\\x1b[2J" in text


@pytest.mark.parametrize(
    ("flags", "edit", "reason"),
    [
        (["--prototypes=5"], {}, "made with --prototypes=6, not 5"),
        (["--policy=protorail"], {}, "it is about protorail_paper"),
        (["--period_hours=2"], {}, "other training data"),
        (["--query_budget=2"], {}, "line 3 .* --query_budget"),
        ([], {"seed": 4}, "about seed 4"),
        ([], {"fold": 1}, "about fold 1"),
        ([], {"step": 91}, "not the one that it answers"),
        ([], {"answer": "merge 1 9"}, "no prototype 9"),
        ([], {"query": {"live": [0], "prototypes": [], "pairs": [[1]]}}, "no valid 'pairs'"),
        ([], {"answer": "undo"}, "undoes nothing"),
        ([], {"answer": 3}, "no valid 'answer'"),
        ([], {"format_version": 4}, "upgrade"),
    ],
)
def test_a_log_that_does_not_fit_is_refused_and_nothing_changes(scripted_run, tmp_path, flags, edit, reason):
    first, *rest = entries(scripted_run / log.FILE_NAME)
    path, text = (
        tmp_path / log.FILE_NAME,
        "".join(json.dumps(entry) + "\n" for entry in (first | edit, *rest)),
    )
    path.write_text(text)
    with pytest.raises(InputError, match=reason):
        train(tmp_path, f"--feedback={path}", *flags)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == text


def test_an_earlier_log_is_kept(tmp_path):
    for answer in ("first", "second", "third"):
        log.Writer(tmp_path / log.FILE_NAME, []).append({"answer": answer})
    kept = {path.name: entries(path)[0]["answer"] for path in tmp_path.iterdir()}
    assert kept == {"feedback.1.jsonl": "first", "feedback.2.jsonl": "second", log.FILE_NAME: "third"}


def test_only_a_last_line_may_be_cut_off(scripted_run, tmp_path, capsys):
    text, path = (scripted_run / log.FILE_NAME).read_text(), tmp_path / "edited.jsonl"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text[:-40], encoding, newline="\r\n")
        assert len(log.read_log(path)) == text.count("\n") - 1
        assert "cut off" in capsys.readouterr().err
    path.write_text(text[:40] + "\n" + text)
    with pytest.raises(InputError, match="line 1 is not JSON"):
        log.read_log(path)


def test_who_is_coached_and_how_often_a_person_is_asked(tmp_path, capsys):
    def session(names, expert=None, folds=1):
        policies = named_policies(names.split(","), ModelOptions())
        return Session(ExpertOptions(expert=expert), QueryOptions(), policies, tmp_path, folds)

    assert list(session("vpa,protorail").policies) == []
    assert list(session("vpa,protorail,protorail_paper", "scripted").policies) == ["protorail"]
    assert list(session("protorail,protorail_paper_kitl").policies) == ["protorail_paper_kitl"]
    with pytest.raises(InputError, match="takes feedback"):
        session("vpa", "scripted")
    assert session("protorail", "scripted").seeded(RiskOptions()).seeds == 3
    assert session("protorail", "terminal", folds=2).seeded(RiskOptions()).seeds == 1
    assert "asked about 2 models" in capsys.readouterr().err
