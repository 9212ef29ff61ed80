import pytest

PROFILE = '[profiles.api]\nextends = "standard"\nbase_url = "http://127.0.0.1"\n'


async def test_each_setting_is_shown_with_its_origin_and_no_secret(cli, server):
    _, changed, _ = await cli("check")
    assert (b"retry.base_backoff" in changed, b"retry.max_attempts" in changed) == (True, False)
    code, out, err = await cli("check", "--all")
    assert (code, err) == (0, "")
    api = out.decode().partition("[profiles.keyed]")[0]
    rows = {line.split()[0]: line.split()[1:] for line in api.splitlines() if line}
    assert rows["retry.base_backoff"] == ["1ms", "profiles.api"]
    assert rows["retry.max_attempts"][0] == "3"
    assert "standard" in rows["retry.max_attempts"][-1]
    assert b"API_TOKEN" in out
    assert b"hush-token" not in out
    assert server.connections == 0


@pytest.mark.parametrize(
    ("ignore", "shown"),
    [("{}", ["ignore", "{}"]), ('{ status = "failed" }', ["ignore.status", '["failed"]'])],
)
async def test_what_a_lookup_ignores_is_shown(cli, tmp_path, ignore, shown):
    lookup = f'template = "/charges/{{once}}", field = "id", settle = "1s", ignore = {ignore}'
    text = f'{PROFILE}operations.pay.lookup = {{ {lookup} }}\n[once]\nfile = "once.db"\n'
    (tmp_path / "broker.toml").write_text(text)
    code, out, _ = await cli("check")
    rows = [line.split()[:2] for line in out.decode().splitlines() if "lookup.ignore" in line]
    assert (code, rows) == (0, [[f"operations.pay.lookup.{shown[0]}", shown[1]]])


async def test_file_saved_on_windows_reads_the_same(cli, tmp_path):
    (tmp_path / "broker.toml").write_text(PROFILE)
    plain = await cli("check")
    (tmp_path / "broker.toml").write_text(PROFILE, encoding="utf-8-sig", newline="\r\n")
    assert plain.code == 0
    assert await cli("check") == plain


async def test_every_problem_is_listed_by_key(cli, tmp_path):
    wrong = 'retry = { max_attempt = 2 }\ntimeout = { total = "soon" }\n'
    (tmp_path / "wrong.toml").write_text(PROFILE + wrong)
    code, out, err = await cli("check", "-c", "wrong.toml")
    assert (code, out) == (2, b"")
    assert "profiles.api.retry.max_attempt: unknown key; did you mean max_attempts?" in err
    assert "profiles.api.timeout.total:" in err


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["check", "-c", "[/red]:smile:\x1b[2J"], "[/red]:smile:\\x1b[2J"),
        (["check", "-c", "."], "cannot be read"),
        (["check", "[/red]\x1b[2J"], "[/red]"),
        (["[/red]\x1b[2J"], "[/red]"),
    ],
)
async def test_bad_argument_is_shown_literally(cli, arguments, shown):
    code, _, err = await cli(*arguments)
    assert code == 2
    assert shown in err
    assert "\x1b" not in err
