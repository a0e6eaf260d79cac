"""A SuperLink and SuperNodes on loopback, with TLS and node authentication as in the manual."""

import contextlib
import datetime
import ipaddress
import json
import os
import signal
import socket
import subprocess
import time

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from tests.strategies.offline import offline_environment

HOST = "127.0.0.1"


class Services(contextlib.ExitStack):
    """Starts Flower's programs in `folder`, and ends them and their children on exit."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._environment = offline_environment(folder)
        self._port = _free_port()

    def start_superlink(self, *, simulation):
        if simulation:
            options, security = ["--insecure", "--simulation"], "insecure = true"
        else:
            _write_certificate(self.folder)
            options = ["--ssl-ca-certfile", "link.pem", "--ssl-certfile", "link.pem"]
            options += ["--ssl-keyfile", "link.key", "--enable-supernode-auth"]
            security = f"root-certificates = '{self.folder / 'link.pem'}'"
        (self.folder / ".flwr").mkdir()
        (self.folder / ".flwr/config.toml").write_text(
            f"[superlink]\ndefault = 'test'\n"
            f"[superlink.test]\naddress = '{HOST}:{self._port}'\n{security}\n"
        )
        self.start("superlink", "flower-superlink", "--host", HOST, "--port", self._port, *options)
        self.wait_until(lambda: _is_listening(self._port))

    def start_supernode(self, name, node_config):
        key = ec.generate_private_key(ec.SECP384R1())
        private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
        public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        (self.folder / name).write_bytes(private)
        (self.folder / f"{name}.pub").write_bytes(public)
        node_id = self.flwr("supernode", "register", f"{name}.pub")["node-id"]
        process = self.start(
            name,
            *("flower-supernode", "--superlink", f"{HOST}:{self._port}"),
            *("--root-certificates", "link.pem", "--auth-supernode-private-key", name),
            *("--host", HOST, "--port", _free_port(), "--node-config", node_config),
        )
        return node_id, process

    def start(self, name, *command):
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=self._environment,
            stdout=self.enter_context((self.folder / f"{name}.log").open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.callback(kill, process)
        return process

    def flwr(self, *arguments):
        done = subprocess.run(
            ["flwr", *arguments, "--format", "json"],
            cwd=self.folder,
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr + self.logs()
        return json.loads(done.stdout)

    def final_status(self, run):
        """`flwr run` exits with 0 even if the ServerApp crashes, so ask for the run's status."""
        self.wait_until(lambda: run.poll() is not None)
        self.wait_until(lambda: self._status().startswith("finished"))
        return self._status()

    def _status(self):
        return self.flwr("list")["runs"][0]["status"]

    def wait_until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.2)

    def logs(self):
        return "".join(f"\n{log.name}:\n{log.read_text()}" for log in self.folder.glob("*.log"))


def kill(process):
    if process.returncode is None:  # once it has been waited for, its id may be another's
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _write_certificate(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=superlink"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(addresses, critical=False)
        .sign(key, hashes.SHA256())
    )
    (folder / "link.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    (folder / "link.key").write_bytes(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
