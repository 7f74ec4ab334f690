"""A person as the knowledge source, at a page on loopback. All that they have done is kept on this side."""

import dataclasses
import secrets
import socket
import sys
import threading
from collections.abc import Mapping
from typing import Any

import flask
import werkzeug.serving
from werkzeug.wrappers import Response

from protorail_jax.core import interrupts
from protorail_jax.core.errors import InputError
from protorail_jax.kitl import answers, effects, web_page
from protorail_jax.kitl.dialogue import Command, Exchange, Labels, Merge, Query, Reply, Split, Undo, VmVote

HOST = "127.0.0.1"
_PATIENCE = 3.0  # seconds that a request waits for the next query, before the page says that training goes on
_ONCE = ("undo", "next", "stop", "merge", "split")  # buttons that need the very latest page
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "form-action 'self'; frame-ancestors 'self'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class _Quiet(werkzeug.serving.WSGIRequestHandler):
    def log(self, *_: Any) -> None:
        """A request's line holds the token."""


@dataclasses.dataclass
class _Sitting:
    """A query on the page."""

    query: Query
    drafts: list[tuple[Command, ...]]  # its answer after each click, for `undo`
    is_last: bool = False  # it is answered, and shown for a last look
    sought: str = ""  # the VM that was looked up

    @property
    def regroupings(self) -> list[Command]:
        return [command for command in self.drafts[-1] if isinstance(command, Merge | Split)]


class Web:
    """The training thread waits in `__call__`, while the server's threads take clicks."""

    def __init__(self, port: int) -> None:
        self.labels: Labels | None = None
        self.subject, self.is_last_model = "the model", True
        self.port, self.token, self.url = port, secrets.token_urlsafe(24), ""
        self.server: werkzeug.serving.BaseWSGIServer | None = None
        self.changed = threading.Condition()
        self.sitting: _Sitting | None = None
        self.answered: list[_Sitting] = []  # about this model
        self.reply: Reply | None = None
        self.stopped, self.note = False, web_page.Note()
        self.version = 0  # of the page; every change raises it
        self.alike_since = 0  # the first version with the present query and prototypes
        self.last_click: Mapping[str, str] = {}
        self.app = flask.Flask(__name__, static_folder=None)
        self.app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=1 << 16)
        self.app.add_url_rule("/", view_func=self._respond, methods=["GET", "POST"])
        self._listen().close()  # refuses a port that is taken before any training

    def _listen(self) -> socket.socket:
        try:
            return socket.create_server((HOST, self.port))
        except OSError as error:
            raise InputError(
                f"--web_port={self.port} cannot be used ({error.strerror}); choose another."
            ) from None

    def _serve(self) -> None:
        with self._listen() as listening:
            self.server = werkzeug.serving.make_server(
                HOST, 0, self.app, threaded=True, request_handler=_Quiet, fd=listening.fileno()
            )
            self.url = f"http://{HOST}:{listening.getsockname()[1]}/?token={self.token}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        print(
            f"\nAnswer at {self.url}\nCtrl-C finishes training with the answers so far.",
            file=sys.stderr,
            flush=True,
        )

    def close(self) -> None:
        self.stopped = True
        if self.server:
            self.server.shutdown()
            self.server = None

    def _respond(self) -> Response:
        request = flask.request
        if not secrets.compare_digest(request.args.get("token", "").encode(), self.token.encode()):
            return flask.Response(
                "Open the whole address that protorail printed.", 403, _HEADERS, "text/plain"
            )
        with self.changed:
            if request.method == "POST":
                if (form := request.form.to_dict()) != self.last_click:  # else it is half of a double-click
                    self.last_click, self.note = form, self._click(form)
                if self.stopped:
                    # With no redirect, since the server may be gone before a browser could follow it.
                    return flask.Response(self._page(), 200, _HEADERS)
                # Always with an anchor, or the browser would keep that of the page before.
                return flask.redirect(
                    flask.url_for("_respond", token=self.token, _anchor=form.get("at", "top")), 303
                )
            self.changed.wait_for(lambda: self.sitting or self.stopped, _PATIENCE)
            return flask.Response(self._page(), 200, _HEADERS)

    def _page(self) -> str:
        if not (sitting := self.sitting):
            return web_page.waiting(self.subject, self.stopped, self.note)
        assert self.labels
        state = web_page.State(
            self.subject,
            self.version,
            self.note,
            sitting.is_last,
            may_undo=sitting.is_last or len(sitting.drafts) > 1 or sitting.query.number > 1,
            may_go_on=not (sitting.is_last and self.is_last_model),
            sought=sitting.sought,
            earlier=[
                c for own in self.answered if own.query.number < sitting.query.number for c in own.drafts[-1]
            ],
        )
        return web_page.render(sitting.query, sitting.drafts[-1], self.labels, state)

    def _is_current(self, form: Mapping[str, str]) -> bool:
        """A vote or a name from an older page still holds, while its prototypes are the same."""
        first = self.version if form.get("do", "").startswith(_ONCE) else self.alike_since
        return form.get("version", "") in map(str, range(first, self.version + 1))

    def _click(self, form: Mapping[str, str]) -> web_page.Note:
        """Carries out a click, and returns what to tell about it."""
        if self.stopped:
            return web_page.refusal(form, "it came after Finish")
        if not (self.sitting and self._is_current(form)):
            return web_page.refusal(form, "its page was out of date. This is the present one")
        sitting, regroupings = self.sitting, self.sitting.regroupings
        try:
            note = web_page.Note(self._carry_out(form, sitting))
        except answers.BadAnswer as problem:
            return web_page.refusal(form, str(problem))
        self.version += 1
        if sitting.regroupings != regroupings:
            self.alike_since = self.version
        return note

    def _carry_out(self, form: Mapping[str, str], sitting: _Sitting) -> str:
        button, query, drafts = form.get("do", ""), sitting.query, sitting.drafts
        if button == "undo" and len(drafts) > 1 and not sitting.is_last:
            return f"Undone, so this no longer holds: “{effects.acknowledged(drafts.pop(), query)[-1]}”"
        if button == "undo" and (sitting.is_last or query.number > 1):
            self._hand_over((Undo(),))
            number = query.number if sitting.is_last else query.number - 1
            return f"Undone: the training since query {number}, which is open again."
        if button in ("next", "stop"):
            self.stopped = button == "stop"
            self._hand_over(drafts[-1])
        elif sitting.is_last:
            raise answers.BadAnswer("this query is answered")
        elif button == "find":
            typed = form.get("vm", "")
            vm = typed if typed in query.entities else typed.strip()
            answers.check((VmVote(vm, 0),), query)
            sitting.sought = vm
        else:
            drafts.append(web_page.clicked(form, drafts[-1], query))
        return ""

    def _hand_over(self, commands: tuple[Command, ...]) -> None:
        self.reply, self.sitting = Reply(commands, "web"), None
        self.changed.notify_all()

    def _wait(self, sitting: _Sitting) -> Reply:
        with self.changed:
            self.sitting, self.reply, self.version = sitting, None, self.version + 1
            self.alike_since = self.version
            self.changed.notify_all()
            try:
                with interrupts.raising():
                    if not self.server:
                        self._serve()
                    while self.reply is None:
                        self.changed.wait(0.5)  # a signal that another thread takes is seen on waking
            except KeyboardInterrupt:
                self.stopped = True
                self._hand_over(sitting.drafts[-1])
            assert self.reply is not None
            return self.reply

    def __call__(self, query: Query) -> Reply | None:
        if self.stopped:
            return None
        if not query.trial:
            raise InputError(
                "No VM of the training hours runs in the calibration hours; use --expert=terminal."
            )
        # A query that `undo` brings back comes with the clicks that it had.
        returning = self.answered and self.answered[-1].query[:3] == query[:3]
        sitting = _Sitting(query, self.answered.pop().drafts if returning else [()])
        reply = self._wait(sitting)
        if self.stopped and not reply.commands:
            return None
        if not reply.undoes:
            self.answered.append(sitting)
        return reply

    def undoes_last(self, last: Exchange) -> bool:
        undoes = not self.stopped and self._wait(_Sitting(last.query, [last.reply.commands], True)).undoes
        if not undoes:
            self.answered.clear()
        return undoes
