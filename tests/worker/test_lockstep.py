"""Workers on 1 to 4 real ranks: right by transformers, and the same bits however the work is split."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.models.margins import DecisiveRouters
from tests.models.oracle import assert_near, load
from tests.parallel.jobs import run_job
from tests.published import Packer
from tests.rotation import in_turn, turns
from tests.support import local_executor
from tests.tiny import FAMILIES, HYBRIDS, make_checkpoint
from tests.worker.cases import CASES, EXACT_CACHE
from tests.worker.job import alone
from tprank.backends.native.backend import NativeBackend
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.kernels.codes import ROTATION
from tprank.launcher.messages import identity_of, require_identity
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import ModelRunner
from tprank.verify import audit
from tprank.verify.reference import reference_model
from tprank.worker.startup import choose_activations
from tprank.worker.warm_up import first_tokens

RANKS = (1, 2, 3, 4)
PROMPTS = [[0, 300, *np.random.default_rng(length).integers(301, size=length - 2).tolist()] for length in (75, 32, 9)]
SPLITS = {
    "2 threads": {"threads": 2},
    "mpi": {"collectives": "mpi"},
    "mpi, 2 threads": {"collectives": "mpi", "threads": 2},
    "random delays": {"wrapper": "stumbling"},
}
SPLIT_CASES = (*FAMILIES, "float16 cache", "int4", "gptq, ordered")
ROUNDING = [name for name, case in CASES.items() if case.rounds]


class Run(NamedTuple):
    case: str
    options: dict
    ranks: tuple[int, ...]


def plain_runs():
    """Each case runs on one rank and on several. A family always meets 3 ranks, for uneven shards."""
    ranks = {name: {1, *counts} for name, counts in turns(CASES, RANKS[1:]).items()}
    for count, names in {2: ROUNDING, 3: FAMILIES}.items():
        for name in names:
            ranks[name].add(count)
    ranks |= dict.fromkeys(("llama", "gpt2", "tied"), RANKS)  # the tests of descriptions read these
    return {name: Run(name, {}, tuple(ranks[name])) for name in CASES}


def split_runs():
    """Llama takes every way of splitting the work on every rank count, and the other cases take one of each."""
    runs = {f"llama, {split}": Run("llama", options, RANKS) for split, options in SPLITS.items()}
    others = [name for name in SPLIT_CASES if name != "llama"]
    ranks = turns(others, RANKS[1:])
    for name, split in in_turn(others, SPLITS):
        runs[f"{name}, {split}"] = Run(name, SPLITS[split], tuple(ranks[name]))
    return runs


NATIVE_RUNS = plain_runs() | split_runs()
TORCH_RUNS = {
    f"{name}, torch": Run(name, {"kernels": "torch"}, tuple(ranks)) for name, ranks in turns(SPLIT_CASES, RANKS).items()
}
CHECKS = {
    f"{name}, {wrapper}": Run(name, options | {"wrapper": wrapper}, (2,))
    for name in ROUNDING
    for wrapper, options in {"audited": {}, "unrounded": EXACT_CACHE}.items()
}
"""tprank.verify.audit says why a model that rounds needs these."""


def runs_on(ranks):
    runs = NATIVE_RUNS | TORCH_RUNS | CHECKS
    return {
        name: (run.case, CASES[run.case].settings | run.options) for name, run in runs.items() if ranks in run.ranks
    }


class Jobs:
    """One job for each rank count, run once for all tests."""

    def __init__(self, root):
        self.folders = {name: str(root / f"model{index}") for index, name in enumerate(CASES)}
        for index, case in enumerate(CASES.values()):
            case.build(root / f"model{index}")
        self.folders["fine-tune"] = str(make_checkpoint(root / "fine-tune", "llama", seed=1))
        self.stderr = {}
        for ranks in RANKS:
            plan = {"folders": self.folders, "prompts": PROMPTS, "runs": runs_on(ranks)}
            (root / "plan.json").write_text(json.dumps(plan))
            self.stderr[ranks] = run_job(ranks, "tests.worker.job", root)
        self.logits = {ranks: dict(np.load(root / f"{ranks}.npz")) for ranks in RANKS}
        self.seen = {ranks: json.loads((root / f"{ranks}.json").read_text()) for ranks in RANKS}

    def ways(self, ranks, run):
        """For each way of batching: its name, the rows of all prompts that it computed, and their logits."""
        for way in ("alone", "chunked"):
            yield way, slice(None), self.logits[ranks][f"{run}/{way}"]
        sparse = self.logits[ranks][f"{run}/sparse"]
        wanted = ~np.isnan(self.logits[1]["llama/sparse"][:, 0])
        assert 3 < wanted.sum() < 30
        yield "sparse", wanted, sparse[wanted]
        if run.partition(",")[0] not in HYBRIDS:  # only the engine forks a recurrent state; tests/models has that
            yield "forked", slice(21, len(PROMPTS[0])), self.logits[ranks][f"{run}/forked"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return Jobs(tmp_path_factory.mktemp("lockstep"))


def log_probabilities(logits):
    return torch.as_tensor(logits).log_softmax(-1).numpy()


def reference(jobs, name):
    """By transformers, on the float weights that the checkpoint's packer left, or that `--weights` rounds to."""
    folder, weights = Path(jobs.folders[name]), CASES[name].settings.get("weights", "auto")
    if weights.startswith("int"):
        return answers(reference_model(folder, weights))
    plain = folder / "dequantised"
    return answers(load(plain if plain.exists() else folder))


def answers(model):
    with torch.no_grad(), DecisiveRouters():
        return log_probabilities(torch.cat([model(torch.tensor([prompt])).logits[0] for prompt in PROMPTS]))


@pytest.mark.parametrize("name", CASES)
def test_log_probabilities_match_transformers(jobs, name):
    logits = jobs.logits[2][f"{name}, unrounded/alone"] if CASES[name].rounds else jobs.logits[1][f"{name}/alone"]
    assert_near(log_probabilities(logits), reference(jobs, name))


@pytest.mark.parametrize("name", ROUNDING)
def test_a_model_that_rounds_has_the_bits_of_a_run_in_which_each_kernel_matched_its_reference(jobs, name):
    assert jobs.logits[2][f"{name}/alone"].tobytes() == jobs.logits[2][f"{name}, audited/alone"].tobytes()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if isinstance(case.edit, Packer)])
def test_the_reference_of_verify_is_the_dequantised_checkpoint(jobs, name):
    folder = Path(jobs.folders[name])
    expected = answers(AutoModelForCausalLM.from_pretrained(folder / "dequantised", dtype=torch.float32))
    np.testing.assert_allclose(answers(reference_model(folder, "auto")), expected, rtol=0, atol=1e-4)


def integer_inputs(folder, weights):
    """tprank's logits on one rank, and all rows that its integer matmuls were given, by their width."""
    inputs, kernels = defaultdict(list), dispatch.rounder()

    def matmul_quantised(out, x, *arguments):
        inputs[x.shape[1]].append(torch.tensor(x))
        kernels.matmul_quantised(out, x, *arguments)

    backend = NativeBackend(audit.replaced(kernels, matmul_quantised=matmul_quantised), weights)
    runner = ModelRunner.alone(declare(folder)[2], backend, weights, 5)
    executor = local_executor(runner.run)
    executor.capacity = runner.capacity
    logits = alone(executor, PROMPTS)
    return logits, {width: torch.cat(rows) for width, rows in inputs.items()}


def rotated_rounding(x):
    """x in 8 bits, in groups of 128 of its rotation. The kernel rotates it, so that no tie falls the other way."""
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % 128))
    dispatch.rounder().hadamard(padded.numpy(), padded.numpy(), False)
    groups = padded.view(-1, 128)
    mantissas, exponents = groups.abs().amax(-1, keepdim=True).frexp()
    peaks = torch.ldexp((mantissas * 2**13 + 0.5).floor() / 2**13, exponents)
    rounded = (groups * (torch.tensor(127.0) / peaks)).round() * peaks / 127
    return (rounded.view(-1, 64) @ torch.from_numpy(ROTATION) / 64).view(padded.shape)[:, : x.shape[1]]


def round_activations(ours, order, rotated):
    """A hook that finds each row of a layer's input among `ours`, and gives the layer that one in 8 bits."""

    def hook(_, arguments):
        ((theirs,),) = arguments
        x = ours[torch.cdist(theirs, ours).argmin(1)]
        assert_near(x, theirs, 1e-4)
        if rotated:
            return rotated_rounding(x)[None]
        for group in order.split(32):
            largest = x[:, group].abs().amax(-1, keepdim=True)
            x[:, group] = (x[:, group] * (torch.tensor(127.0) / largest)).round() * largest / 127
        return x[None]

    return hook


@pytest.mark.parametrize(
    "name", ["int8", "int4", "awq", "awq, partly", "gptq", "gptq, ordered", "gptq, each in its order"]
)
def test_rounded_activations_are_all_that_sets_the_integer_kernels_apart(jobs, tmp_path, name):
    """A value on the edge between two codes may go either way, so each layer goes on from tprank's own input."""
    folder, weights = Path(jobs.folders[name]), CASES[name].settings["weights"]
    logits, ours = integer_inputs(folder, weights)
    assert logits.tobytes() == jobs.logits[2][f"{name}/alone"].tobytes()
    if name.startswith("int"):  # rotated padding has values of its own, for which the oracle has no inputs
        sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
        folder = make_checkpoint(tmp_path, "llama", **sizes)
        logits, ours = integer_inputs(folder, weights)
    model, stored = reference_model(folder, weights), load_file(folder / "model.safetensors")
    for key, module in model.named_modules():
        if f"{key}.qweight" in stored or (name.startswith("int") and isinstance(module, torch.nn.Linear)):
            inputs = module.in_features if isinstance(module, torch.nn.Linear) else module.nx
            order = stored.get(f"{key}.g_idx", torch.zeros(inputs)).argsort(stable=True)
            module.register_forward_pre_hook(round_activations(ours[inputs], order, name.startswith("int")))
    assert_near(log_probabilities(logits), answers(model), 1e-4)


@pytest.mark.parametrize("name", ["int8", "int8, learned positions", "int4", "int4, tied"])
def test_every_rounded_weight_stays_near_the_checkpoints(jobs, name):
    """In steps of a grid that spans its matrix, which the errors of a rotated block can add up to exceed.

    Other tests hold the served model to these weights.
    """
    folder, weights = Path(jobs.folders[name]), CASES[name].settings["weights"]
    held, levels = reference_model(folder, weights).state_dict(), 255 if weights == "int8" else 15
    for key, exact in load(folder).state_dict().items():
        steps = (held[key] - exact).abs().max() / (2 * exact.abs().max() / levels)
        assert 0 < steps < 1.5 if exact.ndim == 2 else steps == 0, key


@pytest.mark.parametrize("run", NATIVE_RUNS)
def test_the_bits_are_those_of_one_prompt_on_one_rank(jobs, run):
    expected = jobs.logits[1][f"{NATIVE_RUNS[run].case}/alone"]
    assert np.isfinite(expected).all()
    for ranks in NATIVE_RUNS[run].ranks:
        for way, rows, logits in jobs.ways(ranks, run):
            assert logits.tobytes() == expected[rows].tobytes(), f"{way} on {ranks} ranks"


@pytest.mark.parametrize("name", SPLIT_CASES)
def test_the_torch_kernels_match_transformers_on_any_ranks(jobs, name):
    expected = reference(jobs, name)
    for ranks in TORCH_RUNS[f"{name}, torch"].ranks:
        assert jobs.seen[ranks][f"{name}, torch"]["kernels"] == "torch"
        for _, rows, logits in jobs.ways(ranks, f"{name}, torch"):
            assert_near(log_probabilities(logits), expected[rows], 0.03 if name == "float16 cache" else 1e-3)


def test_the_description_says_what_ran(jobs):
    transports = [jobs.seen[ranks][run]["collectives"] for ranks in (1, 4) for run in ("llama", "llama, mpi")]
    assert transports == ["none", "none", "shared memory", "mpi"]
    seen = jobs.seen[2]["llama, 2 threads"]
    assert seen["kernels"].startswith("native-")
    assert (seen["family"], seen["vocab_size"], seen["max_context"], seen["kv_blocks"]) == ("llama", 301, 512, 20)
    shares = [(rank["heads"], rank["kv_heads"], rank["threads"]) for rank in seen["ranks"]]
    assert shares == [([0, 5], [0, 2], 2), ([5, 9], [1, 3], 2)]
    assert jobs.seen[4]["gpt2"]["ranks"][3]["heads"] == [3, 3]
    half = jobs.seen[2]["float16 cache"]
    assert (half["weights"], half["kv_dtype"]) == ("bfloat16", "bfloat16")
    names = [jobs.seen[2][name]["weights"] for name in ("int8", "int4", "awq, partly", "gptq", "awq and int4")]
    assert names == ["int8", "int4", "awq", "gptq", "int4"]


def test_activations_are_bfloat16_beside_bfloat16_weights_unless_asked(jobs):
    seen = jobs.seen[1] | jobs.seen[2] | jobs.seen[3] | jobs.seen[4]
    names = ("llama", "bfloat16", "bfloat16 activations", "int4", "awq", "float16 cache, torch")
    assert [seen[name]["activations"] for name in names] == [
        "float32",
        "float32",
        "bfloat16",
        "int8",
        "int8",
        "float32",
    ]
    assert seen["float16 cache"]["activations"] == "bfloat16"
    exact, rounded = (jobs.logits[2][f"bfloat16 activations, {run}/alone"] for run in ("unrounded", "audited"))
    assert 1e-3 < np.abs(exact - rounded).max() / exact.std() < 0.5


def test_the_default_gives_the_same_bits_on_every_processor(tmp_path):
    """The portable set is for processors without a fused multiply-add, and rounds otherwise."""
    blueprint, results = declare(make_checkpoint(tmp_path, "llama", dtype=torch.bfloat16))[2], set()
    for name in dispatch.native_sets():
        activations = choose_activations("auto", name, "bfloat16")
        assert activations == "bfloat16"
        if name != "native-portable":
            runner = ModelRunner.alone(
                blueprint, NativeBackend(dispatch.start(name, 1), "auto", activations), "auto", 4
            )
            results.add(runner.run(first_tokens(runner.capacity, 0)).tobytes())
    assert len(results) == 1


def test_tied_weights_are_held_once(jobs):
    held = {name: jobs.seen[1][name]["ranks"][0]["weight_bytes"] for name in CASES}
    assert held["tied"] == held["tied, head only"] == held["tied, stored twice"] == held["llama"] - 304 * 72 * 4
    assert held["tied, but different"] == held["llama"]


@pytest.mark.parametrize("ranks", RANKS)
def test_bandwidth_counts_a_ranks_weights_and_the_cache_of_each_sequence(jobs, ranks):
    shares = jobs.seen[ranks]["tied"]["ranks"]
    assert jobs.seen[ranks]["bytes read"] == [one["weight_bytes"] + 26 * one["kv_bytes_per_token"] for one in shares]


@pytest.mark.parametrize("ranks", RANKS)
def test_a_hosts_ranks_share_a_quarter_of_its_memory_for_the_cache(jobs, ranks):
    block_bytes = 16 * sum(rank["kv_bytes_per_token"] for rank in jobs.seen[ranks]["llama"]["ranks"])
    assert jobs.seen[ranks]["default blocks"] == [(10 << 20) // block_bytes] * ranks


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("context", "--max-context is 513, but this model's limit is 512"),
        ("cache", "lower --kv-cache-tokens"),
        ("memory", "the weights need"),
        ("unbuilt", "install a C compiler"),
        ("one unbuilt", "torch"),
        ("one older processor", "native-portable"),
        ("one faulty set", "native-portable"),
        ("no sound set", "the native-portable kernels fail their self-check on rank 2: norm differs"),
        ("version", "same tprank version"),
        ("checkpoint", "same checkpoint"),
        ("options", "same options"),
    ],
)
def test_all_ranks_come_to_the_same_end_at_start_up(jobs, fault, outcome):
    (only,) = {rank[fault] for rank in jobs.seen[3]["start-ups"]}
    assert outcome in only


def test_replicas_must_round_alike_whatever_their_kernels_are_called(jobs):
    info = jobs.seen[1]["llama"] | {"version": "1", "fingerprint": "f", "adapters": {}}
    assert dispatch.digest(dispatch.native_sets()[info["kernels"]]).startswith(info["rounding"])
    require_identity(identity_of(info), info | {"kernels": "native-newer"})
    with pytest.raises(StartupError, match="its kernels give other bits"):
        require_identity(identity_of(info), info | {"rounding": "torch"})


def test_ranks_whose_kernels_round_alike_each_take_their_best(jobs):
    chosen = [rank["one newer processor"] for rank in jobs.seen[3]["start-ups"]]
    assert chosen == ["native-portable", "native-portable", "native-newer"]


def test_falling_back_to_torch_warns_once(jobs):
    assert jobs.stderr[3].count("the native kernels are missing on rank 2") == 1


def test_falling_back_from_a_faulty_set_warns_once(jobs):
    assert jobs.stderr[3].count("the native-faulty kernels fail their self-check on rank 2") == 1
