"""An HTTP server on 127.0.0.1 with the Hub's endpoints for one model, for tests of the real client."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTES = {
    "info": r"/api/models/(?P<repo_id>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?",
    "tree": r"/api/models/(?P<repo_id>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)(/(?P<directory>.+))?",
    "file": r"/(?P<repo_id>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


class MockHub(ThreadingHTTPServer):
    def __init__(self, repo_id):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url, self.repo_id = f"http://127.0.0.1:{self.server_port}", repo_id
        self.commits, self.refs = {}, {}
        self.requests, self.downloads = [], set()
        self.failures = {}  # by route: "gated", "hanging" or "unavailable"
        self.stopped = threading.Event()

    def publish(self, directory, ref="main"):
        """Commit the files in `directory`, point `ref` at the commit, and return its hash."""
        commit = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in directory.iterdir()}
        self.refs[ref] = commit
        return commit


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        matches = ((route, re.fullmatch(pattern, path)) for route, pattern in _ROUTES.items())
        route, match = next(((route, match) for route, match in matches if match), (None, None))
        if match is None:
            return self.respond(404)
        hub.requests.append(path)
        revision = unquote(match["revision"] or "main")
        commit = hub.refs.get(revision, revision)
        if hub.failures.get(route) == "hanging":
            return hub.stopped.wait(30)  # then closes the connection, which is not a timeout
        if hub.failures.get(route) == "unavailable":
            return self.respond(503)
        if hub.failures.get(route) == "gated":
            return self.respond(403, error_code="GatedRepo")
        if match["repo_id"] != hub.repo_id:
            return self.respond(401, error_code="RepoNotFound")
        if commit not in hub.commits:
            return self.respond(404, error_code="RevisionNotFound")
        files = hub.commits[commit]
        if route == "info":
            return self.respond(200, json.dumps({"id": hub.repo_id, "sha": commit}).encode())
        if route == "tree" and not match["directory"]:
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            return self.respond(200, json.dumps(listing).encode())
        if route == "tree" or match["name"] not in files:
            return self.respond(404, commit=commit, error_code="EntryNotFound")
        if self.command == "GET":
            hub.downloads.add(match["name"])
        return self.respond(200, files[match["name"]], commit)

    do_HEAD = do_GET

    def respond(self, status, body=b"", commit=None, error_code=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        for name, value in (headers | {"X-Repo-Commit": commit, "X-Error-Code": error_code}).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
