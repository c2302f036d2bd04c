"""What the ranks settle together at start-up. All call each function, and all get the same answer or error."""

import hashlib
import logging
from collections import Counter
from pathlib import Path

from tprank.backends.device import CPU, Device
from tprank.batch import BLOCK_TOKENS
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.kernels.interface import STORAGE
from tprank.models import lora_folder, registry
from tprank.models.blueprint import Blueprint
from tprank.models.lora_folder import LoraFolders
from tprank.models.registry import Declared
from tprank.models.resolved import ResolvedModel
from tprank.parallel.group import Group
from tprank.parallel.limits import address_space
from tprank.settings import Activations, Settings, Weights
from tprank.weights.formats.registry import format_of
from tprank.weights.source import open_source

logger = logging.getLogger(__name__)

STATES_SHARE = 0.2
"""Of the memory that the weights leave, what recurrent states may take beside the KV cache."""

_FLOAT_FORMATS = (*STORAGE, "fp8")

CACHE_SHARES = {"cpu": 0.25, "cuda": 0.7}
"""The KV cache's share of the memory that the weights leave. On a GPU the rest is for a step's own tensors."""

MOST_CACHE_SHARE = 0.8

MAX_BLOCKS = 2**31 // BLOCK_TOKENS - 1  # slots are 32-bit


def require_same(group: Group, what: str, value: object) -> None:
    everyone = group.exchange([group.host, value])
    first_host, first = everyone[0]
    for rank, (host, other) in enumerate(everyone):
        if other != first:
            raise StartupError(
                f"all ranks need the same {what}, but rank 0 on {first_host} has {first} and rank {rank} on {host} "
                f"has {other}"
            )


def declare_together(
    group: Group, folder: Path, trust_remote_code: bool = False, lora: LoraFolders = None, what: str = "checkpoint"
) -> Declared:
    """The model, as rank 0 resolves it. For a native family the other ranks then need no torch and no transformers."""
    source = open_source(folder)
    config = hashlib.sha256(repr(source.fields).encode(errors="replace")).hexdigest()[:12]
    require_same(group, f"config of the {what}", config)
    declared = packed = refusal = None
    if group.rank == 0:
        try:
            resolved = registry.recall_or_resolve(source, trust_remote_code)
            if resolved:
                declared = registry.declare_resolved(source, resolved, trust_remote_code, lora)
                registry.remember(source, trust_remote_code, resolved)
                packed = resolved.pack()
            if lora:
                lora_folder.require_same_settings(lora, source, trust_remote_code)
        except StartupError as error:
            refusal = [error.message, error.field]
    packed, refusal = group.exchange([packed, refusal])[0]
    if refusal:
        raise StartupError(*refusal)
    if declared is None:
        declared = registry.declare_resolved(source, packed and ResolvedModel.unpack(packed), trust_remote_code, lora)
    require_same(group, what, declared.checkpoint.fingerprint())
    if lora:
        require_same(group, "LoRA adapters", declared.blueprint.lora.digest())
    return declared


def choose_kernels(group: Group, settings: Settings) -> str:
    """This rank's kernels: its best, if all ranks' best round alike, and otherwise the best that all have."""
    offers = group.exchange(dispatch.candidates("torch" if settings.uses_torch else settings.kernels))
    best: str = offers[group.rank][0]
    if len(bests := {offer[0] for offer in offers}) > 1 and dispatch.TORCH not in bests:
        digests = group.exchange(not dispatch.self_check(best) and dispatch.digest(dispatch.native_sets()[best]))
        if all(digests) and len(set(digests)) == 1:
            return best
    common: list[str] = [name for name in offers[0] if all(name in offer for offer in offers)]
    if not common:
        raise StartupError(f"the ranks have no kernels in common; in rank order they offer {offers}")
    if common[0] == dispatch.TORCH and not settings.uses_torch and group.rank == 0:
        logger.warning(
            "the native kernels are missing on rank %d, so torch computes: several times slower, and the last bits of "
            "a result depend on its batch; %s",
            offers.index([dispatch.TORCH]),
            dispatch.BUILD_HINT,
        )
    return _first_sound(group, common)


def _first_sound(group: Group, names: list[str]) -> str:
    """The first kernels that pass their self-check on every rank."""
    for name in names:
        faults = group.exchange(dispatch.self_check(name))
        if not any(faults):
            return name
        rank = next(rank for rank, fault in enumerate(faults) if fault)
        failure = (
            f"the {name} kernels fail their self-check on rank {rank}: {faults[rank]} differs from its torch reference"
        )
        if name != names[-1] and group.rank == 0:
            logger.warning("%s, so slower ones compute", failure)
    raise StartupError(f"{failure}; rebuild tprank with another compiler, or use --kernels torch")


def choose_activations(wanted: Activations, kernels: str, weights: str) -> str:
    """The type in which the CPU's `kernels` multiply activations by such `weights`. It is the same on any processor."""
    if kernels != dispatch.TORCH and weights in ("bfloat16", "fp8"):
        return "bfloat16" if wanted == "auto" else wanted
    return "float32" if kernels == dispatch.TORCH or weights in _FLOAT_FORMATS else "int8"


def weight_bytes(blueprint: Blueprint, wanted: Weights, *, packed: bool = False) -> Counter[str]:
    """The whole model's size, by format. If `packed`, as the native kernels hold it."""
    sizes: Counter[str] = Counter()
    for matrix in blueprint.matrices:
        form = format_of(matrix, wanted)
        sizes[form.name] += (form.packed_bytes if packed else form.nbytes)(matrix.outputs, matrix.inputs)
    return sizes


def widening(blueprint: Blueprint, wanted: Weights) -> str | None:
    """A warning of the memory that a GGUF file's types take, if the kernels can't hold them as they are."""
    stored: Counter[str] = Counter()
    held = 0
    for matrix in blueprint.matrices if wanted == "auto" else ():
        if (blocks := matrix.blocks) and (form := format_of(matrix, wanted)).name == "float16":
            stored[str(blocks.block_type)] += blocks.stored_bytes(matrix.outputs * matrix.inputs)
            held += form.nbytes(matrix.outputs, matrix.inputs)
    if not held:
        return None
    return (
        f"the {' and '.join(sorted(stored))} weights are widened to float16, and take {_size(held)} where the file has "
        f"{_size(stored.total())}: a Q4_K_M file, or --weights int8, takes less and is faster"
    )


def weights_name(sizes: Counter[str], wanted: Weights) -> str:
    """What `--weights` asked for; for `auto`, the checkpoint's quantisation, or else its commonest type."""
    if wanted != "auto":
        return wanted
    return max(sizes, key=lambda form: (form not in _FLOAT_FORMATS, form not in STORAGE, sizes[form]))


def require_memory(group: Group, weight_bytes: int, device: Device = CPU, *, has_mtp: bool = False) -> None:
    """Refuse to start unless each host or GPU can hold its ranks' weights. `weight_bytes` is this rank's."""
    for host, available, needed in _memories(group, weight_bytes, device):
        if needed > available:
            raise StartupError(
                f"the weights need {_size(needed)} on {host}, which has {_size(available)} available: add "
                f"{'hosts' if device == CPU else 'GPUs'}, or use a smaller model or narrower --weights"
                + "; --no-mtp leaves out the multi-token prediction head"
                * has_mtp
            )


def cache_blocks(
    group: Group,
    bytes_per_token: int,
    tokens: int | None,
    replicas: int = 1,
    device: Device = CPU,
    groups: int = 1,
    promised: int = 0,
) -> int:
    """How many blocks each of the cache's `groups` has: enough for `tokens`, or what every host can spare.

    A replica that has lost a host comes as near as its memory allows to `tokens`, or to the tokens that it has
    `promised` a request.
    """
    most = MAX_BLOCKS // groups
    blocks = most if tokens is None else min(most, -(-tokens // BLOCK_TOKENS))
    for host, available, block_bytes in _memories(group, bytes_per_token * BLOCK_TOKENS, device):
        if not block_bytes:
            continue
        room = available / replicas / block_bytes
        if tokens is None:
            blocks = min(blocks, max(1, int(room * CACHE_SHARES[device.type]), -(-promised // BLOCK_TOKENS)))
        if promised:
            blocks = min(blocks, max(1, int(room * MOST_CACHE_SHARE)))
        if blocks * block_bytes > available:
            raise StartupError(
                f"a KV cache of {blocks * BLOCK_TOKENS} tokens needs {_size(blocks * block_bytes)} on {host}, which "
                f"has {_size(available)} available: lower --kv-cache-tokens"
            )
    return blocks


def state_slots(group: Group, state_bytes: int, replicas: int = 1, device: Device = CPU) -> int:
    """How many recurrent states every host can spare. `state_bytes` is this rank's part of one."""
    slots = MAX_BLOCKS
    for host, available, size in _memories(group, state_bytes, device):
        if size > available:
            raise StartupError(
                f"a recurrent state needs {_size(size)} on {host}, which has {_size(available)} available"
            )
        slots = min(slots, max(1, int(STATES_SHARE * available / replicas / size))) if size else slots
    return slots


def shares_gpu(group: Group, device: Device) -> bool:
    return device != CPU and len(set(group.exchange(device.memory_name(group.host)))) < group.size


def free_memories(group: Group, device: Device) -> list[tuple[str, int]]:
    """The name of each rank's host or GPU, and its available memory."""
    group.barrier()  # so that no rank measures while another still loads
    return group.exchange([device.memory_name(group.host), device.free_memory()])


def _memories(group: Group, need: int, device: Device) -> list[tuple[str, int, int]]:
    """Each host's or GPU's name, its available memory, and the sum of its ranks' needs.

    A rank that may map only so much (`ulimit -v`) is a memory of its own as well.
    """
    memories: dict[str, list[tuple[int, int]]] = {}
    for (name, available), needed in zip(free_memories(group, device), group.exchange(need), strict=True):
        memories.setdefault(name, []).append((available, needed))
    for rank, (limit, needed) in enumerate(group.exchange([address_space() if device == CPU else None, need])):
        if limit:
            name, available = limit
            memories[f"rank {rank} under {name}"] = [(available, needed)]
    return [
        (name, min(available for available, _ in ranks), sum(needed for _, needed in ranks))
        for name, ranks in memories.items()
    ]


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
