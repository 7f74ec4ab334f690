"""Accounts and certificates, and the errors that all platforms share. No message holds a password."""

import os
import ssl
from pathlib import Path

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.collect.options import SourceOptions

TIMEOUT_SECONDS = 180
_ACCOUNT = ("PROTORAIL_USER", "PROTORAIL_PASSWORD")


def account(usual: tuple[str, str]) -> tuple[str, str]:
    """The user and the password, from our two variables or else from the platform's `usual` two."""
    for user, password in (map(os.environ.get, names) for names in (_ACCOUNT, usual)):
        if user and password:
            if not (user + password).isprintable():  # a library would refuse it, and show it
                raise InputError("The user's name or the password holds a line break; remove it.")
            return user, password
    raise InputError(f"Set {' and '.join(_ACCOUNT)} (or {' and '.join(usual)}) to a read-only account.")


def tls_context(options: SourceOptions) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=options.ca_file and Path(options.ca_file).expanduser())
    except OSError:
        raise InputError(f"--ca_file={options.ca_file} is no file of certificates in PEM form.") from None
    if options.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def verify(options: SourceOptions) -> bool | str:
    """The same choice, as the library `requests` takes it."""
    tls_context(options)
    return str(Path(options.ca_file).expanduser()) if options.ca_file else not options.insecure


def wrong_password(options: SourceOptions) -> InputError:
    return InputError(f"{options.source} refuses the login; check the user's name and the password.")


def missing_privilege(options: SourceOptions, needed: str) -> InputError:
    return InputError(f"{options.source}: the account lacks a privilege. It needs {needed}.")


def failure(options: SourceOptions, error: Exception) -> InputError:
    """For a connection that could not be made or kept, and for any other refusal."""
    cause = " ".join(str(getattr(error, "msg", None) or error).split()) or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        reason = cause.partition("certificate verify failed: ")[2].partition(" (_ssl")[0].rstrip(".")
        return InputError(
            f"The certificate of {options.source} cannot be verified ({reason}). Name your authority's "
            "certificate in --ca_file, or pass --insecure to do without the check."
        )
    return InputError(
        f"The connection to {options.source} failed ({cause[-300:]}). Nothing was changed; check the address "
        "and run again."
    )


def by_status(options: SourceOptions, status: int | None, error: Exception, needed: str) -> InputError:
    """For an HTTP request that failed. `needed` names the privileges that the account should have."""
    refusals = {401: wrong_password(options), 403: missing_privilege(options, needed)}
    return refusals.get(status or 0) or failure(options, error)
