"""A mock Hub on loopback, with as much of the HTTP API as the real client needs to upload and download."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import RepoCard

TOKEN = "hf_mocktoken"
LICENSES = ("mit", "apache-2.0", "unknown")
REPO_ID_PATTERN = re.compile(r"([\w-]+/)?[\w.-]+", re.ASCII)
REPO_PATH_PATTERN = re.compile(r"(?:/api)?(?:/(model|dataset)s)?/([\w-]+/[\w-]+)(?:\.git)?/?(.*)")


@dataclass
class MockRepo:
    is_private: bool
    files_by_commit: dict[str, dict[str, bytes]] = field(default_factory=lambda: {"0" * 40: {}})

    def resolve_revision(self, revision="main"):
        return next(reversed(self.files_by_commit)) if revision == "main" else revision

    def get_files(self, revision="main"):
        return self.files_by_commit[self.resolve_revision(revision)]


class MockHubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # by repository type and id
        self.lfs_objects = {}
        self.requests = []  # each path, with its User-Agent header
        self.drops_commits = False


def find_invalid_metadata(card_text):
    """Return the keys of a card's metadata that the Hub's schema rejects."""
    metadata = RepoCard(card_text).data.to_dict()
    results = [result for model in metadata.get("model-index", ()) for result in model["results"]]
    is_valid = {
        "license": metadata["license"] in LICENSES,
        "base_model": REPO_ID_PATTERN.fullmatch(metadata.get("base_model", "none")),
        "dataset.type": all(REPO_ID_PATTERN.fullmatch(result["dataset"]["type"]) for result in results),
    }
    return [key for key in is_valid if not is_valid[key]]


class MockHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_content(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route_request(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((path, self.headers.get("User-Agent", "")))
        if self.command == "PUT":
            self.server.lfs_objects[hashlib.sha256(body).hexdigest()] = body
            return self.send_content({})
        if path == "/api/validate-yaml":
            if invalid_keys := find_invalid_metadata(json.loads(body)["content"]):
                return self.send_content(f'"{invalid_keys[0]}" is invalid'.encode(), 400)
            return self.send_content({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send_content({"error": "Invalid credentials"}, 401)
        if path == "/api/repos/create":
            return self.create_repo(json.loads(body))
        repo_type, repo_id, subpath = REPO_PATH_PATTERN.fullmatch(path).groups("model")
        if (repo_type, repo_id) not in self.server.repos:
            return self.send_content({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        return self.route_repo_request(repo_id, self.server.repos[repo_type, repo_id], subpath, body)

    do_GET = do_HEAD = do_POST = do_PUT = route_request

    def create_repo(self, request):
        repo_type = request.get("type", "model")
        repo_id = f"{request['organization']}/{request['name']}"
        status = 409 if (repo_type, repo_id) in self.server.repos else 200
        is_private = request.get("private") or request.get("visibility") == "private"
        self.server.repos.setdefault((repo_type, repo_id), MockRepo(is_private))
        url_prefix = "datasets/" if repo_type == "dataset" else ""
        self.send_content({"url": f"{self.server.url}/{url_prefix}{repo_id}"}, status)

    def route_repo_request(self, repo_id, repo, subpath, body):
        endpoint, revision, file_name = [*subpath.split("/", 2), "", ""][:3]
        if endpoint == "info":
            actions = {"actions": {"upload": {"href": f"{self.server.url}/blob"}}}
            return self.send_content({"objects": [item | actions for item in json.loads(body)["objects"]]})
        commit_hash = repo.resolve_revision(revision or "main")
        files = repo.get_files(commit_hash)
        match endpoint:
            case "preupload":
                entries = [
                    {"path": path, "uploadMode": "regular" if path.endswith((".md", ".json")) else "lfs"}
                    for path in (item["path"] for item in json.loads(body)["files"])
                ]
                return self.send_content({"files": [entry | {"shouldIgnore": False} for entry in entries]})
            case "commit":
                return None if self.server.drops_commits else self.create_commit(repo_id, repo, body)
            case "resolve":
                etag = hashlib.sha256(files[file_name]).hexdigest()
                return self.send_content(files[file_name], ETag=etag, X_Repo_Commit=commit_hash)
            case "tree":
                entries = [
                    {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                    for path, content in files.items()
                ]
                return self.send_content(entries)
        siblings = [{"rfilename": path} for path in files]
        return self.send_content({"id": repo_id, "sha": commit_hash, "private": repo.is_private, "siblings": siblings})

    def create_commit(self, repo_id, repo, body):
        files = dict(repo.get_files())
        for line in map(json.loads, body.splitlines()):
            operation = line["value"]
            match line["key"]:
                case "deletedFile":
                    del files[operation["path"]]
                case "lfsFile":
                    files[operation["path"]] = self.server.lfs_objects[operation["oid"]]
                case "file":
                    files[operation["path"]] = base64.b64decode(operation["content"])
        commit_hash = hashlib.sha1(body).hexdigest()
        repo.files_by_commit[commit_hash] = files
        self.send_content({"commitOid": commit_hash, "commitUrl": f"{self.server.url}/{repo_id}/commit/{commit_hash}"})
