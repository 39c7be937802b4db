"""SmolLM2-135M-Instruct behind the tensors of Triton's vLLM backend."""

import json
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from huggingface_hub import hf_hub_download
from llama import MAX_TOKENS, Cache, Llama
from sampler import END_OF_TURN, Sampler
from tokenizers import Tokenizer

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PROMPT_STEP = 128  # tokens that are read at once


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json", revision=REVISION)
        self.tokenizer = Tokenizer.from_file(tokenizer).compile()
        self.llama = Llama(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
        self.turn = threading.Lock()  # one step uses every core, so the requests take turns

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            threading.Thread(target=self.answer, args=[request], daemon=True).start()

    def answer(self, request: Any) -> None:
        sender = request.get_response_sender()
        try:
            for response in self.responses(request):
                sender.send(response)
        except Exception as error:
            is_callers = isinstance(error, ValueError | TypeError)
            status = triton.TritonError.INVALID_ARG if is_callers else triton.TritonError.INTERNAL
            sender.send(triton.InferenceResponse(error=triton.TritonError(str(error), status)))
        sender.send(flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def responses(self, request: Any) -> Iterator[Any]:
        given = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
        sampler = Sampler(**json.loads(given.get("sampling_parameters", "{}")))
        prompt = given["text_input"].decode()
        ids = self.tokenizer.encode(prompt).ids
        if not 0 < len(ids) < MAX_TOKENS:
            raise ValueError(f"the prompt must have 1 to {MAX_TOKENS - 1} tokens")
        stream = given.get("stream")
        unsent, tokens = "" if stream or given.get("exclude_input_in_output") else prompt, 0
        for text, reason in self.write(request, ids, sampler):
            unsent, tokens = unsent + text, tokens + 1
            if stream or reason:
                outputs = {
                    "text_output": np.array([unsent.encode()], object),
                    "finish_reason": np.array([str(reason)], object),
                    "num_input_tokens": np.array(len(ids), np.uint32),
                    "num_output_tokens": np.array([tokens], np.uint32),
                }
                wanted = [n for n in outputs if n == "text_output" or given.get(f"return_{n}")]
                yield triton.InferenceResponse([triton.Tensor(n, outputs[n]) for n in wanted])
                unsent, tokens = "", 0

    def write(
        self, request: Any, prompt: list[int], sampler: Sampler
    ) -> Iterator[tuple[str, str | None]]:
        """For each token, the text that is now certain. The last comes with its finish reason."""
        cache: Cache = {}
        written: list[int] = []
        decoder = self.tokenizer.decode_stream(skip_special_tokens=True)
        most = min(sampler.max_tokens, MAX_TOKENS - len(prompt))
        unread, held, reason = prompt, "", None
        while not (reason or request.is_cancelled()):
            with self.turn:
                logits = self.llama.logits(unread[:PROMPT_STEP], cache)
            if unread := unread[PROMPT_STEP:]:
                continue
            written.append(token := sampler.choose(logits, prompt, written))
            unread, held = [token], held + (decoder.step(token) or "")
            reason = "stop" if token == END_OF_TURN else "length" if len(written) >= most else None
            if stops := [held.index(stop) for stop in sampler.stop if stop in held]:
                held, reason = held[: min(stops)], "stop"
            # The end of the text may be the start of a stop string.
            end = len(held) - (0 if reason else max(map(len, sampler.stop), default=1) - 1)
            yield held[: max(end, 0)], reason
            held = held[max(end, 0) :]
