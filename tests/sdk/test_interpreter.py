"""The stock code interpreter SDK on the real `code-interpreter-v1`, through a gateway.

These cover what ortet adds. docs/code-interpreter.md says how E2B's own tests are run.
"""

import json
import secrets
import statistics
import subprocess
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from conftest import used_by_one_test
from e2b import NotFoundException, SandboxException, Template, TimeoutException
from e2b_code_interpreter import Sandbox
from harness import PATIENCE, until
from small_cluster import small_cluster

TEMPLATE = "code-interpreter-v1"

# For each language: set x to 41, print x + 1, print the variable V, and never end.
LANGUAGES = {
    "python": ("x = 41", "print(x + 1)", "import os; print(os.getenv('V', ''))", "while 1: pass"),
    "js": ("let x = 41", "console.log(x + 1)", "console.log(process.env.V ?? '')", "for (;;);"),
    "ts": (
        "const x: number = 41",
        "console.log(x + (1 as number))",
        "console.log(process.env.V ?? '')",
        "await new Promise<void>((done) => setTimeout(done, 1e9))",
    ),
    "bash": ("x=41", "echo $((x + 1))", 'printf "%s\\n" "$V"', "sleep 1d; x=0"),
    "r": ("x <- 41", "writeLines(format(x + 1))", "writeLines(Sys.getenv('V'))", "Sys.sleep(1e6)"),
}


@pytest.fixture(scope="module")
def running_cluster():
    """A team's first create starts the build."""
    with (
        tempfile.TemporaryDirectory(prefix="ortet-interpreter-") as folder,
        small_cluster(Path(folder)) as cluster,
    ):
        key = cluster.cli("key", "create", "--quiet", "--team", "first").strip()
        with pytest.raises(SandboxException, match=f"409.*`ortet template logs {TEMPLATE}`"):
            Sandbox.create(api_key=key, api_url=cluster.url, domain="localhost")
        assert "the template is ready" in cluster.cli("template", "logs", TEMPLATE)
        yield cluster


@pytest.fixture(autouse=True)
def cluster(running_cluster, monkeypatch):
    yield from used_by_one_test(running_cluster, monkeypatch)


@pytest.fixture
def sandbox(cluster):
    return create()


def create(template=None, **options):
    return Sandbox.create(template, timeout=3600, request_timeout=PATIENCE, **options)


def run(sandbox, code, language=None, **options):
    execution = sandbox.run_code(code, language=language, **options)
    assert execution.error is None, execution
    return execution


def printed(sandbox, code, language=None, **options):
    return "".join(run(sandbox, code, language, **options).logs.stdout).removesuffix("\n")


def test_every_language_keeps_its_state_through_an_interrupt_a_fork_and_a_pause(cluster):
    own, of_cell = "it's \"the sandbox's\"", "$(a)\n\\ `é` !b"
    parent = create(envs={"V": own})
    for language, (assign, _, show_v, forever) in LANGUAGES.items():
        run(parent, assign, language)
        assert printed(parent, show_v, language, envs={"V": of_cell}) == of_cell
        with pytest.raises(TimeoutException):
            parent.run_code(forever, language=language, timeout=1)
        assert printed(parent, show_v, language) == own

    run(parent, "import os, random; seen = []")
    family = [parent, *parent.fork(count=2, timeout=3600, request_timeout=PATIENCE)]
    family[-1].pause()
    family[-1] = Sandbox.connect(family[-1].sandbox_id, request_timeout=PATIENCE)
    for member in family:
        for language, (_, add, show_v, _) in LANGUAGES.items():
            assert [printed(member, code, language) for code in (add, show_v)] == ["42", own]
        ids = run(member, "seen.append(os.environ['E2B_SANDBOX_ID']); seen").results[0].json
        assert ids == [member.sandbox_id]
    # As docs/sandboxes.md says of any program.
    assert len({run(member, "random.random()").text for member in family}) == 1
    assert len({run(member, "os.urandom(16).hex()").text for member in family}) == 3


def test_sandboxes_of_one_template_share_no_random_numbers(cluster):
    def draws(sandbox):
        python = "import random, ssl; print(random.random(), ssl.RAND_bytes(16).hex())"
        node = "console.log(Math.random(), crypto.randomUUID())"
        return [*printed(sandbox, python).split(), *printed(sandbox, node, "js").split()]

    assert len({*draws(create()), *draws(create())}) == 8


def test_a_cell_has_the_variables_that_a_command_has(cluster):
    sandbox = create(envs={"TZ": "EAST-9"}, metadata={"ortet.downloads": "cache"})
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    of_cell = json.loads(printed(sandbox, show))
    of_command = json.loads(sandbox.commands.run(f"python -c '{show}'").stdout)
    for name in ["E2B_SANDBOX_ID", "TZ", "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"]:
        assert of_cell[name] == of_command[name]
    assert printed(sandbox, "import time; print(time.strftime('%z'))") == "+0900"


def test_only_the_holder_of_the_token_runs_code(cluster, sandbox):
    def execute(body='{"code": "1"}', **headers):
        headers |= {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999"}
        return httpx.post(f"{cluster.url}/execute", content=body, headers=headers, timeout=PATIENCE)

    own = {"X-Access-Token": sandbox._envd_access_token}
    others = {"X-Access-Token": create()._envd_access_token}
    for headers in ({}, others, {"Connection": "ortet-access-token-missing"}):
        assert execute(**headers).status_code == 401
    assert '"execution_count": 1' in execute(**own).text

    for body, cause in {
        "{": "not JSON",
        "{}": "code is missing",
        '{"code": 1}': "code must be a string",
        '{"code": "\\ud800"}': "UTF-8",
        '{"code": "", "language": "java"}': "no kernel for 'java'",
        '{"code": "", "env_vars": {"A=": ""}}': "Cannot set 'A='",
    }.items():
        answer = execute(body, **own)
        assert (answer.status_code, cause in answer.text) == (400, True), answer.text
    with pytest.raises(SandboxException, match="is not a folder"):
        sandbox.create_code_context(cwd="/nowhere")
    with pytest.raises(NotFoundException):
        sandbox.restart_code_context("none")


def test_a_kernel_or_a_server_that_ends_is_reported_and_replaced(sandbox):
    run(sandbox, "let x = 41", "js")
    error = sandbox.run_code("x = 1; import os; os.abort()").error
    assert (error.name, "Aborted" in error.value) == ("ContextRestarting", True)
    assert sandbox.run_code("x").error.name == "NameError"
    assert printed(sandbox, "console.log(x)", "js") == "41"

    pid = printed(sandbox, "import os; print(os.getpid())")
    sandbox.commands.run(f"sudo kill -9 {pid}; until ! ps -o stat= {pid} | grep -v Z; do :; done")
    assert "its variables are lost" in run(sandbox, "1").logs.stderr[0]

    assert "status 3" in sandbox.run_code("x=1; exit 3", language="bash").error.value
    assert printed(sandbox, "echo ${x-unset}", "bash") == "unset"

    context = sandbox.create_code_context(request_timeout=PATIENCE)
    with ThreadPoolExecutor() as pool:
        began = []
        code = "print(flush=True)\nwhile 1: pass"
        cell = pool.submit(sandbox.run_code, code, context=context, on_stdout=began.append)
        until("the cell runs", lambda: began)
        sandbox.remove_code_context(context)
        assert "was removed" in cell.result().error.value

    server = printed(sandbox, "import os; print(os.getppid())")
    health = "curl --silent --retry 300 --retry-delay 1 --retry-all-errors 127.0.0.1:49999/health"
    sandbox.commands.run(f"sudo kill -9 {server}; {health}", timeout=PATIENCE)
    assert printed(sandbox, "import os; print(os.getppid())") != server
    assert sandbox.commands.run("pgrep --count -f '/run/kerne[l]-'").stdout == "2\n"


def test_large_output_arrives_whole_and_too_much_is_an_error(sandbox):
    program = "seq -f 'é%.0f' 300000"
    expected = subprocess.check_output(program, shell=True, text=True).removesuffix("\n")
    for language, code in {
        "python": f'import os; _ = os.system("{program}")',
        "bash": program,
        "js": "console.log(Array.from({ length: 300000 }, (_, n) => `é${n + 1}`).join('\\n'))",
    }.items():
        is_whole = printed(sandbox, code, language) == expected
        assert is_whole, language
    many = printed(sandbox, "for n in range(1500): print(n, flush=True)")
    assert many.split() == [str(n) for n in range(1500)]
    assert printed(sandbox, "for letter in 'abc': print(letter, end='', flush=True)") == "abc"
    assert sandbox.run_code("kept = 1; print('x' * 2**27)").error.name == "OutputLimitExceeded"
    assert run(sandbox, "kept").text == "1"

    run(sandbox, "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1)")
    for word in ("first", "second"):
        assert printed(sandbox, f"pool.submit(print, '{word}').result()") == word


def test_tables_and_charts_hold_the_data_that_was_given(sandbox):
    def chart(code):
        return run(sandbox, f"{code}; plt.show()").results[0].chart

    run(sandbox, "import matplotlib.pyplot as plt, pandas as pd")
    table = "pd.DataFrame({'n': [1, None], 't': pd.to_datetime(['2020-01-02', None])})"
    assert run(sandbox, table).results[0].data == {
        "n": [1, None],
        "t": ["2020-01-02T00:00:00", None],
    }
    for draw in ("bar", "barh"):
        bars = chart(f"plt.{draw}(['a', 'b'], [5, 5])").elements
        assert [(it.label, it.value) for it in bars] == [("a", 5), ("b", 5)]
    bars = chart("pd.DataFrame({'x': [1, 2], 'y': [3, -4]}, index=['a', 'b']).plot.bar()").elements
    assert [(it.group, it.label, it.value) for it in bars][1::2] == [("x", "b", 2), ("y", "b", -4)]

    days = "pd.date_range('2020-01-30', periods=2)"
    (line,) = chart(f"pd.Series([7, 8], {days}).plot(); plt.axhline(7.5)").elements
    assert line.points == [("2020-01-30T00:00:00", 7), ("2020-01-31T00:00:00", 8)]

    values = [1, 2, 3, 4, 5, 6, 7, 8, 100]
    quartiles = statistics.quantiles(values, method="inclusive")
    for options in ("", "orientation='horizontal', patch_artist=True, showmeans=True"):
        (box,) = chart(f"plt.boxplot([{values}], tick_labels=['v'], {options})").elements
        assert [box.first_quartile, box.median, box.third_quartile] == quartiles
        assert (box.label, box.min, box.max, box.outliers) == ("v", 1, 8, [100])
    for other in ("scatter", "bar"):
        assert chart(f"plt.plot([1, 2]); plt.{other}([1], [2])").type == "unknown"


def test_pip_can_put_a_newer_package_in_front_of_debians(sandbox, tmp_path):
    with zipfile.ZipFile(name := tmp_path / "xlrd-99-py3-none-any.whl", "w") as wheel:
        wheel.writestr("xlrd/__init__.py", "__version__ = '99'")
        wheel.writestr("xlrd-99.dist-info/METADATA", "Name: xlrd\nVersion: 99\n")
        wheel.writestr("xlrd-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("xlrd-99.dist-info/RECORD", "")
    sandbox.files.write(name.name, name.read_bytes())
    sandbox.commands.run(f"pip install --no-index {name.name}", timeout=PATIENCE)
    assert run(sandbox, "import xlrd; xlrd.__version__").text == "99"


def test_a_teams_template_that_is_built_from_it_runs_cells_also_after_a_boot(cluster, monkeypatch):
    key = cluster.cli("key", "create", "--quiet", "--team", secrets.token_hex(4)).strip()
    monkeypatch.setenv("E2B_API_KEY", key)
    recipe = Template().from_template(TEMPLATE).run_cmd("echo 'n = 7' >/home/user/own.py")
    Template.build(recipe.set_envs({"V": "built"}).set_user("other"), "own", memory_mb=512)
    sandbox = create("own")
    code = "import os, own; print(own.n, os.environ['V'])"
    assert printed(sandbox, code) == "7 built"
    with pytest.raises(NotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=cluster.key)

    sandbox.pause(keep_memory=False)
    booted = Sandbox.connect(sandbox.sandbox_id, request_timeout=PATIENCE)
    assert booted.run_code("own").error.name == "NameError"
    assert printed(booted, code) == "7 built"
    booted.kill()
