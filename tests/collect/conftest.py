import pytest
from platform_servers import PASSWORD, certificate_in, contents

import protorail_jax


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return certificate_in(tmp_path_factory.mktemp("tls"))


@pytest.fixture(autouse=True)
def account(monkeypatch):
    monkeypatch.setenv("PROTORAIL_USER", "reader")
    monkeypatch.setenv("PROTORAIL_PASSWORD", PASSWORD)


@pytest.fixture
def refused():
    """Checks that a run gives one line with these words and no password, and leaves the folder as it was."""

    def check(words, source, out, **options):
        before = contents(out)
        with pytest.raises(protorail_jax.InputError, match=words) as raised:
            protorail_jax.collect(source, out, **options)
        assert "\n" not in str(raised.value) and "horse" not in str(raised.value)
        assert contents(out) == before

    return check
