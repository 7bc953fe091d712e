"""A stand-in for the Hugging Face hub on 127.0.0.1, with the routes that uploads and downloads use."""

import base64
import contextlib
import hashlib
import json

from fastapi import FastAPI, HTTPException, Request, Response

from tests.helpers.servers import run_server


class StandInHub:
    def __init__(self):
        self.url = None
        self.revisions = {}  # By repository, and then by branch, tag or commit hash: the hash and the files.
        self.downloaded_paths = []

    def add_commit(self, repository, files, *, tag=None):
        """Makes `files`, a dict of bytes by path, the contents of the branch main. Returns the commit hash."""
        commit_hash = hashlib.sha1(b"".join([repository.encode(), *files.values()])).hexdigest()
        names = filter(None, ("main", tag, commit_hash))
        self.revisions.setdefault(repository, {}).update(dict.fromkeys(names, (commit_hash, files)))
        return commit_hash

    def get_commit(self, repository, revision):
        if repository not in self.revisions:
            raise HTTPException(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in self.revisions[repository]:
            raise HTTPException(404, headers={"X-Error-Code": "RevisionNotFound"})
        return self.revisions[repository][revision]

    def get_environment(self, home_directory):
        """Returns the variables under which the hub's client contacts only this server."""
        switches = ("TELEMETRY", "UPDATE_CHECK", "XET")
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home_directory),
            "HF_TOKEN": "hf_stand_in",
            **{f"HF_HUB_DISABLE_{name}": "1" for name in switches},
        }


@contextlib.contextmanager
def run_hub():
    hub, app = StandInHub(), FastAPI()

    @app.get("/api/models/{owner}/{name}/revision/{revision}")
    def get_model_info(owner: str, name: str, revision: str):
        return {"id": f"{owner}/{name}", "sha": hub.get_commit(f"{owner}/{name}", revision)[0]}

    @app.get("/api/models/{owner}/{name}/tree/{revision}")
    def list_files(owner: str, name: str, revision: str):
        _, files = hub.get_commit(f"{owner}/{name}", revision)
        return [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in files.items()
        ]

    @app.api_route("/{owner}/{name}/resolve/{revision}/{path:path}", methods=["GET", "HEAD"])
    def download_file(owner: str, name: str, revision: str, path: str):
        commit_hash, files = hub.get_commit(f"{owner}/{name}", revision)
        hub.downloaded_paths.append(path)
        headers = {"X-Repo-Commit": commit_hash, "ETag": hashlib.sha1(files[path]).hexdigest()}
        return Response(files[path], headers=headers)

    @app.post("/api/repos/create")
    def create_repository(body: dict):
        return {"url": f"{hub.url}/{body['organization']}/{body['name']}"}

    @app.post("/api/validate-yaml")
    def validate_card():
        return {}

    @app.post("/api/models/{owner}/{name}/preupload/main")
    def choose_upload_modes(body: dict):
        return {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in body["files"]]}

    @app.post("/api/models/{owner}/{name}/commit/main")
    async def create_commit(owner: str, name: str, request: Request):
        entries = [each["value"] for each in map(json.loads, (await request.body()).splitlines())]
        files = {each["path"]: base64.b64decode(each["content"]) for each in entries if "content" in each}
        commit_hash = hub.add_commit(f"{owner}/{name}", files)
        return {"commitOid": commit_hash, "commitUrl": f"{hub.url}/{owner}/{name}/commit/{commit_hash}"}

    with run_server(app) as client:
        hub.url = client.url
        yield hub
