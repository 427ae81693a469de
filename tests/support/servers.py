"""Servers on loopback: moto's S3, and a web server. Either can be slowed, or made to stop answering."""

import logging
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from werkzeug.serving import make_server
from werkzeug.utils import send_from_directory
from werkzeug.wrappers import Request, Response


class Server:
    """Serves a WSGI application, and notes its requests."""

    def __init__(self, application, delay=0.0):
        self.application = application
        self.delay = delay
        self.requests = []
        self.most_in_flight = 0
        self.answering = threading.Event()
        self.answering.set()
        self._in_flight = set()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._handle, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def _handle(self, environ, start_response):
        self.requests.append(environ)
        self._in_flight.add(id(environ))
        self.most_in_flight = max(self.most_in_flight, len(self._in_flight))
        self.answering.wait()
        time.sleep(self.delay)
        self._in_flight.discard(id(environ))
        return self.application(environ, start_response)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


def web_server(folder):
    def application(environ, start_response):
        path = Path(folder, environ["PATH_INFO"].encode("latin-1").decode().strip("/"))
        if path.is_dir():
            names = [entry.name + "/" * entry.is_dir() for entry in path.iterdir()]
            links = "".join(f'<a href="{name.replace(" ", "%20")}">x</a>' for name in names)
            response = Response(links, mimetype="text/html")
        elif path.is_file():
            response = send_from_directory(path.parent, path.name, environ)
        else:
            response = Response(status=404)
        return response(environ, start_response)

    return Server(application)


def s3_server(delay=0.0):
    from moto.server import create_backend_app

    return Server(create_backend_app("s3"), delay)


@contextmanager
def s3_environment(endpoint):
    """Point every S3 client at one endpoint, with dummy credentials and no other source of any."""
    import s3fs

    before = dict(os.environ)
    for name in before:
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
    )
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        yield
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        os.environ.clear()
        os.environ.update(before)


def upload(endpoint, bucket, folder):
    import boto3

    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket=bucket)
    for path in sorted(Path(folder).rglob("*")):
        key = str(path.relative_to(folder))
        if path.is_file():
            client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
        else:  # As Amazon's console marks a folder.
            client.put_object(Bucket=bucket, Key=f"{key}/")


def intercept(server, answer):
    """Let `answer(request)` reply in the server's place, unless it returns None. Returns what ends that."""
    usual = server.application

    def application(environ, start_response):
        return (answer(Request(environ)) or usual)(environ, start_response)

    server.application = application
    return lambda: setattr(server, "application", usual)
