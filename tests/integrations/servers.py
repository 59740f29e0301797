"""An OpenAI-style server of the tests' own, on the loopback interface."""

import contextlib
import socket
import subprocess
import time


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def client_of(command, port, **options):
    import openai

    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(command, **options) as server:
        try:
            deadline = time.monotonic() + 600
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(openai.APIConnectionError):
                    with contextlib.suppress(openai.APIStatusError):
                        client.models.list()
                    break
                time.sleep(1)
            yield client
        finally:
            server.terminate()
