"""The Triton example on Triton itself, the server in NVIDIA's nvidia-pytriton wheel. Too large for the test suite.

That wheel needs an older NumPy, so it gets an environment of its own:

python -m venv TRITON && TRITON/bin/pip install nvidia-pytriton msgpack pydantic pyzmq
python -m tests.triton_server TRITON
"""

import json
import os
import shutil
import sys
import sysconfig
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import tprank
from tests.launcher.harness import free_port
from tests.support import ROOT, SMOLLM, background, is_idle, wait_until

MODELS = ROOT / "docs/examples/triton"


def events(url, prompt, **parameters):
    body = json.dumps({"text_input": prompt, "parameters": parameters}).encode()
    with urllib.request.urlopen(f"{url}/v2/models/tprank_llm/generate_stream", body, 120) as response:
        yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: "))


def is_ready(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/v2/health/ready"):
        return True


def check(url, client):
    prompts = [f"The number {number} is" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(lambda prompt: list(events(url, prompt, max_tokens=20)), prompts))
    assert min(map(len, streams)) > 1
    texts = ["".join(event["text_output"] for event in stream) for stream in streams]
    assert texts == [answer.text for answer in client.generate(prompts, max_tokens=20)]

    left = events(url, "a", max_tokens=4000, min_tokens=4000)
    next(left)
    left.close()
    wait_until(lambda: is_idle(client))
    assert client.stats()["requests_cancelled"] == 1
    print("8 streams equal the client's, and a dropped connection cancels its request")


if __name__ == "__main__":
    (site,) = Path(sys.argv[1]).absolute().glob("lib/python*/site-packages")
    home, version, port = site / "pytriton/tritonserver", site.parent.name.removeprefix("python"), free_port()
    with tempfile.TemporaryDirectory() as scratch, tprank.serve(SMOLLM, ranks=2, quiet=True) as server:
        backend = shutil.copytree(home / "backends/python", Path(scratch, "python"))
        shutil.copy(home / "python_backend_stubs" / version / "triton_python_backend_stub", backend)
        command = [home / "bin/tritonserver", "--model-repository", MODELS, "--backend-directory", scratch]
        command += [
            "--http-address",
            "127.0.0.1",
            "--http-port",
            port,
            "--exit-timeout-secs",
            5,
            "--allow-grpc",
            "0",
            "--allow-metrics",
            "0",
        ]
        environment = os.environ | {
            "TPRANK_CONNECT": str(server.endpoint_file),
            "PATH": f"{site.parents[2] / 'bin'}:{os.defpath}",  # Triton takes the python3 that it finds
            "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{site / 'nvidia_pytriton.libs'}",
        }
        with background(command, log := Path(scratch, "log"), env=environment, cwd=ROOT) as triton:
            try:
                wait_until(lambda: is_ready(f"http://127.0.0.1:{port}") or triton.poll() is not None, 60)
                check(f"http://127.0.0.1:{port}", server.client())
            finally:
                triton.terminate()
                triton.wait(60)
                print(log.read_text(), file=sys.stderr)
