"""Holds one of each kind of state that a fork must keep, and uses them all for each request."""

import json
import os
import pty
import re
import socket
import sqlite3
import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer

shell, terminal = pty.fork()
if shell == 0:
    os.execvp("bash", ["bash", "--norc"])

listener = socket.create_server(("127.0.0.1", 0))
sender = socket.create_connection(listener.getsockname())
receiver = listener.accept()[0]
sender.send(b"start")

unlinked = tempfile.TemporaryFile(dir="/var/tmp")  # noqa: SIM115

database = sqlite3.connect("/var/tmp/state.db")
database.execute("pragma journal_mode = wal")
database.execute("create table words (word)")


def ask_shell(word):
    os.write(terminal, f'words="$words {word}"; echo "<$(echo $words)>"\n'.encode())
    printed = b""
    while not (found := re.search(rb"<([\w ]+)>", printed)):
        printed += os.read(terminal, 4096)
    return found[1].decode().split()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        word = self.path[1:]
        # Each request leaves bytes unread in the connection, and a transaction open.
        unread = receiver.recv(100).decode()
        sender.send(word.encode())
        database.commit()
        database.execute("insert into words values (?)", [word])
        unlinked.write(f"{word} ".encode())
        unlinked.seek(0)
        state = {
            "pid": os.getpid(),
            "terminal": ask_shell(word),
            "connection": unread,
            "unlinked": unlinked.read().decode().split(),
            "database": [word for [word] in database.execute("select word from words")],
            "random": os.urandom(16).hex(),
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(state).encode())


HTTPServer(("127.0.0.1", 8001), Handler).serve_forever()
