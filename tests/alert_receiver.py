"""Where alerts' webhooks go in tests."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Receiver(ThreadingHTTPServer):
    """Keeps what is posted to it, and answers with `statuses` and then with 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.posts, self.statuses = [], []
        self.key = "whsec_c2lnbmluZy1rZXktb2YtdGhlLXRlc3Rz"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def told(self):
        return [(post.json["type"], post.json["data"]["title"]) for post in self.posts]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        post = SimpleNamespace(path=self.path, headers=dict(self.headers), body=body)
        post.json = json.loads(body)
        self.server.posts.append(post)
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"ok" if status == 200 else self.path.encode())

    def log_message(self, *args):
        pass
