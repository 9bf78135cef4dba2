"""Stands in for the Internet at one address: every name leads there, and it serves one page."""

import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ADDRESS = sys.argv[1]


def answer_lookups(server):
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        # A reply with one question and one answer: an address for that name, good for a minute.
        header = query[:2] + bytes.fromhex("8180 0001 0001 0000 0000")
        answer = bytes.fromhex("c00c 0001 0001 0000003c 0004") + socket.inet_aton(ADDRESS)
        server.sendto(header + question + answer, client)


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"Example Domain\n")


names = socket.socket(type=socket.SOCK_DGRAM)
names.bind((ADDRESS, 53))
threading.Thread(target=answer_lookups, args=[names], daemon=True).start()
ThreadingHTTPServer((ADDRESS, 80), Page).serve_forever()
