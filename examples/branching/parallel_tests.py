"""Tests that would spoil each other's database, each in a sandbox of its own from one snapshot."""

from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox

QUERY = """
import os, sqlite3
database = sqlite3.connect("db").executescript(os.environ["SQL"])
print(*database.execute("select count(*) from users").fetchone())
"""

# What each test does, and how many users it then expects.
TESTS = {
    "insert": ("insert into users values ('c')", 3),
    "delete": ("delete from users", 0),
    "update": ("update users set name = 'x'", 2),
}


def users_after(sandbox: Sandbox, statements: str) -> int:
    return int(sandbox.commands.run("python3 query.py", envs={"SQL": statements}).stdout)


def main() -> None:
    prepared = Sandbox.create()
    prepared.files.write("query.py", QUERY)
    users_after(prepared, "create table users (name); insert into users values ('a'), ('b')")
    snapshot = prepared.create_snapshot().snapshot_id
    prepared.kill()

    def passes(name: str) -> bool:
        statements, expected = TESTS[name]
        with Sandbox.create(snapshot) as sandbox:
            return users_after(sandbox, statements) == expected

    with ThreadPoolExecutor() as threads:
        print("passed:", dict(zip(TESTS, threads.map(passes, TESTS), strict=True)))
    Sandbox.delete_snapshot(snapshot)


if __name__ == "__main__":
    main()
