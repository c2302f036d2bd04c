"""The program that keeps vLLM, OpenVINO or ONNX Runtime loaded, in that engine's own environment and on 2 threads.

Its arguments are a function below, and that function's options as JSON. For each line of JSON on stdin it does that
work, and prints the seconds from the start to the end of each step.
"""

import itertools
import json
import os
import sys
import time

import numpy as np

THREADS, CONTEXT, CACHE_GB = 2, 4352, 1


def vllm(model, cores):
    os.environ |= {
        "VLLM_CPU_KVCACHE_SPACE": str(CACHE_GB),
        "VLLM_CPU_OMP_THREADS_BIND": cores,
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    sizes = {"max_model_len": CONTEXT, "max_num_seqs": 256}
    loaded = LLM(model, dtype="bfloat16", enable_prefix_caching=False, distributed_executor_backend="uni", **sizes)
    engine, names = loaded.llm_engine, map(str, itertools.count())

    def steps(prompts, new):
        plain = {"temperature": 0, "ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
        for prompt in prompts:
            engine.add_request(next(names), {"prompt_token_ids": prompt}, SamplingParams(max_tokens=new, **plain))
        done = []
        while engine.has_unfinished_requests():
            done += engine.step()
            yield
        assert [len(answer.outputs[0].token_ids) for answer in done] == [new] * len(prompts)

    return steps


def openvino(folder, precision):
    import openvino_genai as genai
    from openvino import Tensor

    config = genai.SchedulerConfig()
    config.cache_size, config.max_num_batched_tokens, config.enable_prefix_caching = CACHE_GB, 512, False
    properties = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": precision}
    engine, names = genai.ContinuousBatchingPipeline(folder, config, "CPU", properties), itertools.count()

    def steps(prompts, new):
        plain = genai.GenerationConfig(max_new_tokens=new, ignore_eos=True)
        handles = [engine.add_request(next(names), Tensor(np.array([prompt])), plain) for prompt in prompts]
        while engine.has_non_finished_requests():
            engine.step()
            yield
        assert [len(handle.read_all()[0].generated_ids) for handle in handles] == [new] * len(prompts)

    return steps


def onnx_encoder(tokenizer, file):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(file, options)
    return _mean_pooling(tokenizer, lambda inputs: session.run(None, inputs))


def openvino_encoder(tokenizer, file):
    from openvino import Core

    return _mean_pooling(tokenizer, Core().compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": THREADS}))


def _mean_pooling(tokenizer_file, forward):
    """Texts of like lengths share a batch, so that there is little padding."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)

    def steps(texts, batch_size):
        encoded = sorted((each.ids for each in tokenizer.encode_batch(texts)), key=len)
        for first in range(0, len(encoded), batch_size):
            batch = encoded[first : first + batch_size]
            mask = np.arange(len(batch[-1])) < np.array([[len(ids)] for ids in batch])
            padded = np.zeros(mask.shape, np.int64)
            padded[mask] = np.concatenate(batch)
            inputs = {"input_ids": padded, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * padded}
            mask[:, None].astype(np.float32) @ forward(inputs)[0]
            yield

    return steps


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # engines log to stdout
        work = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
        for arguments in map(json.loads, sys.stdin):
            start = time.perf_counter()
            print([time.perf_counter() - start for _ in work(*arguments)], file=results, flush=True)
