"""Runs in a guest: a WebSocket echo server on loopback, with TLS if it is given a PEM file."""

import base64
import hashlib
import socketserver
import ssl
import sys

ACCEPT_SALT = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
CLOSE = 8


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        path = self.rfile.readline().split()[1]
        lines = (line.split(b":", 1) for line in iter(self.rfile.readline, b"\r\n"))
        key = {name.lower(): value.strip() for name, value in lines}[b"sec-websocket-key"]
        accept = base64.b64encode(hashlib.sha1(key + ACCEPT_SALT).digest())
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Accept: %s\r\nX-Path: %s\r\n\r\n" % (accept, path)
        )
        while head := self.rfile.read(2):
            short = head[1] & 127
            extended = self.rfile.read({126: 2, 127: 8}.get(short, 0))
            length = int.from_bytes(extended, "big") if extended else short
            mask = int.from_bytes((self.rfile.read(4) * length)[:length], "big")
            payload = int.from_bytes(self.rfile.read(length), "big") ^ mask
            self.wfile.write(bytes([head[0], short]) + extended + payload.to_bytes(length, "big"))
            if head[0] & 15 == CLOSE:
                break


server = socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Echo)
if len(sys.argv) > 2:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[2])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print("listening", flush=True)
server.serve_forever()
