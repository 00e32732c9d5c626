"""Converts a merged model to GGUF with llama.cpp's own tools, and checks it in llama.cpp's server."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import requests

from orchestrator.errors import InputError, RunFailed
from orchestrator.export.checking import (
    HALF_NOISE,
    Disagreement,
    Expectation,
    Probe,
    trained_prompts,
)
from orchestrator.templates.chat_template import ChatTemplate

GGUF_FILE, HOME_VARIABLE, CONVERTER = "model.gguf", "LLAMA_CPP", "convert_hf_to_gguf.py"
CONVERTED = ("f32", "f16", "bf16", "q8_0")
QUANTIZED = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_m", "q2_k")
CONTEXT, CANDIDATES, START_SECONDS, REPLY_SECONDS = 2048, 100, 600, 600
Ask = Callable[..., Any]


@dataclass(frozen=True)
class LlamaCpp:
    form: str
    converter: Path
    quantizer: str | None
    server: str | None

    @classmethod
    def find(cls, form: str) -> "LlamaCpp":
        if (form := form.lower()) not in CONVERTED + QUANTIZED:
            raise InputError(f"--gguf-type takes {', '.join(CONVERTED + QUANTIZED)}.")
        home = [Path(given).absolute()] if (given := os.environ.get(HOME_VARIABLE)) else []
        folders = [*home, *(h / "build/bin" for h in home), *map(Path, os.get_exec_path())]
        if not (
            converter := next((f / CONVERTER for f in folders if (f / CONVERTER).is_file()), None)
        ):
            raise InputError(
                f"--gguf needs llama.cpp's {CONVERTER}. Clone https://github.com/ggml-org/llama.cpp, "
                f"and set {HOME_VARIABLE} to that folder."
            )
        program = partial(shutil.which, path=os.pathsep.join(map(str, folders)))
        if form in QUANTIZED and not program("llama-quantize"):
            raise InputError(f"{form} needs llama.cpp's llama-quantize on the PATH. q8_0 does not.")
        return cls(form, converter, program("llama-quantize"), program("llama-server"))

    def convert(self, merged: Path, file: Path, name: str) -> None:
        first = file if self.form in CONVERTED else merged / GGUF_FILE
        options = [
            "--outtype",
            self.form if self.form in CONVERTED else "f16",
            f"--model-name={name}",
        ]
        _run([sys.executable, self.converter, merged, "--outfile", first, *options], CONVERTER)
        if first != file:
            _run([str(self.quantizer), first, file, self.form.upper()], "llama-quantize")

    def check(self, file: Path, template: ChatTemplate, expected: Expectation | None) -> str:
        if self.server is None:
            return "It was not checked against the run: llama-server is not on the PATH."
        with _serving(self.server, file) as ask:
            for turns, tokens in trained_prompts(template):
                text = ask("apply-template", messages=turns)["prompt"]
                if ask("tokenize", content=text, add_special=True)["tokens"] != tokens:
                    raise Disagreement("llama.cpp makes other tokens of a prompt.")
            forced = {
                "prompt": [0],
                "n_predict": 2,
                "logit_bias": [[template.stop_tokens[0], 1000]],
            }
            if ask("completion", **forced, temperature=0)["stop_type"] != "eos":
                raise Disagreement("llama.cpp does not stop at the token that ends an answer.")
            if expected is None:
                return "Its prompts and its stop token were checked against the run, and its weights not."
            return expected.hold(partial(_log_probs, ask), HALF_NOISE)


def _run(command: list[Any], name: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = next(reversed(done.stderr.strip().splitlines()), "")[:400]
        raise RunFailed(
            f"llama.cpp's {name} failed: {last}\nA newer llama.cpp may know this model."
        )


def _log_probs(ask: Ask, probe: Probe) -> np.ndarray:
    """A token that is not among the candidates is at best as likely as the last of them."""
    found = []
    for place, token in zip(probe.places.tolist(), probe.likeliest.tolist(), strict=True):
        prompt = probe.tokens[: place + 1].tolist()
        # A token that is no whole character would come with no probabilities.
        reply = ask(
            "completion", prompt=prompt, n_predict=1, n_probs=CANDIDATES, grammar='root ::= "a"'
        )
        listed = {
            c["id"]: c["logprob"] for c in reply["completion_probabilities"][0]["top_logprobs"]
        }
        found.append(listed.get(token, min(listed.values())))
    return np.array(found)


@contextmanager
def _serving(server: str, file: Path) -> Iterator[Ask]:
    """On a loopback port of its own choice, for this process alone."""
    key, session = secrets.token_hex(16), requests.Session()
    session.trust_env, session.headers["Authorization"] = False, f"Bearer {key}"
    command = [server, "-m", str(file), "--host", "127.0.0.1", "--port", "0", "--jinja"]
    process = psutil.Popen(
        [*command, "--ctx-size", str(CONTEXT), "--parallel", "1"],
        env=os.environ | {"LLAMA_API_KEY": key},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )

    def ask(path: str, **body: Any) -> Any:
        reply = session.post(f"{url}/{path}", json=body, timeout=REPLY_SECONDS)
        reply.raise_for_status()
        return reply.json()

    try:
        url = _address(process, session)
        yield ask
    except (requests.RequestException, psutil.Error, LookupError) as error:
        raise Disagreement(f"llama-server could not run it ({type(error).__name__}).") from error
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


def _address(process: psutil.Popen, session: requests.Session) -> str:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for socket in (s for s in process.net_connections() if s.status == psutil.CONN_LISTEN):
            url = f"http://127.0.0.1:{socket.laddr.port}"
            if session.get(f"{url}/health", timeout=REPLY_SECONDS).ok:
                return url
        time.sleep(0.1)
    raise Disagreement("llama-server cannot load it. A newer llama.cpp may know this model.")
