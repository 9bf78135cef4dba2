"""GET /add/WORD adds a row and leaves its transaction open. GET /commit commits."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg2
import redis

database = psycopg2.connect(host="db", user="postgres")
cursor, cache = database.cursor(), redis.Redis("cache")
cursor.execute("create table if not exists orders (word text)")
database.commit()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/commit":
            database.commit()
        else:
            cursor.execute("insert into orders values (%s)", [self.path.removeprefix("/add/")])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(cache.incr("requests")).encode())


HTTPServer(("", 8000), Handler).serve_forever()
