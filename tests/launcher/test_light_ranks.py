"""Ranks on the native kernels do without torch, and all but the first without transformers."""

import os

import psutil

from tests.launcher.harness import kill, rank_pid, serving
from tests.support import bits, wait_until

NOTE_IMPORTS = """
import os, sys

def note(event, arguments):
    if event == "import" and arguments[0] in ("torch", "transformers"):
        with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as file:
            print(os.environ.get("PMI_RANK", "supervisor"), arguments[0], file=file)

sys.addaudithook(note)
"""


def test_only_rank_0_imports_transformers_and_only_its_first_start_imports_torch(tmp_path, tiny_model):
    (tmp_path / "sitecustomize.py").write_text(NOTE_IMPORTS)
    imports, params = tmp_path / "imports", {"max_tokens": 20, "temperature": 1, "top_p": 0.9, "seed": 1, "logprobs": 2}
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "TPRANK_CACHE_DIR": str(tmp_path / "cache")}
    with serving(tmp_path, tiny_model, "-n", 2, "--weights", "int4", env=environment) as server:
        client, chat = server.wait_ready().client, [{"role": "user", "content": "Hi"}]
        first = client.chat(chat, **params)
        assert set(imports.read_text().splitlines()) == {"0 torch", "0 transformers"}
        victim = rank_pid(client, 1)
        assert psutil.Process(victim).memory_info().rss < 80e6

        imports.unlink()
        kill(victim)
        wait_until(lambda: "ready again" in server.log, 120)
        assert bits(client.chat(chat, **params)) == bits(first)
        assert set(imports.read_text().splitlines()) == {"0 transformers"}
