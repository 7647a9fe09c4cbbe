"""The C++ interface, documented in include/hysparse."""

import enum
from array import array
from collections.abc import Callable, Sequence

MAX_TOP_LOGPROBS: int

class Device(enum.Enum):
    auto = 0
    cpu = 1
    cuda = 2
    reference = 3

class Precision(enum.Enum):
    auto = 0
    f32 = 1
    bf16 = 2

class CachePrecision(enum.Enum):
    auto = 0
    fp8 = 1

class Quantization(enum.Enum):
    none = 0
    fp8 = 1
    int8 = 2
    int4 = 3

class Prefill(enum.Enum):
    demand = 0
    exit = 1
    all = 2

class Speculation(enum.Enum):
    on = 0
    off = 1
    always = 2

class Reuse(enum.Enum):
    off = 0
    prefix = 1
    full = 2
    splice = 3

class Repair(enum.Enum):
    on = 0
    off = 1

class Fallback(enum.Enum):
    none = 0
    requested = 1
    low_confidence = 2
    out_of_range = 3

class FinishReason(enum.Enum):
    stop = 0
    length = 1
    cancelled = 2

class WeightFormats:
    dense: Quantization
    experts: Quantization
    group_size: int

class EngineOptions:
    model: str
    device: Device
    dtype: Precision
    kv_dtype: CachePrecision
    prefill: Prefill
    reuse: Reuse
    splice_seam: int
    splice_tail: int
    repair: Repair
    speculation: Speculation
    quantize: WeightFormats
    quantize_activations: bool
    random_weights: bool
    portable_kernels: bool
    rope_scaling: str
    threads: int
    chunk_size: int
    max_batch: int
    max_queue: int
    max_context: int
    memory_bytes: int
    token_count: int
    accept_pages: bool
    lora: str
    student: str
    policy: str
    trace: str
    cache_dir: str
    cache_dir_bytes: int

class Sampling:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    seed: int | None

class Request:
    def __init__(self, prompt: array[int]) -> None: ...
    max_tokens: int
    sampling: Sampling
    stop_tokens: list[int]
    ignore_eos: bool
    top_logprobs: int
    prompt_logprobs: bool
    awaits_pages: bool
    scored_tokens: int
    full_compute: bool
    masked: bool
    cache_salt: str

class Alternative:
    id: int
    logprob: float

class ScoredToken:
    id: int
    logprob: float
    top: list[Alternative]

class AttentionCall:
    batch: int
    rows: int
    length: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int
    capacity: int
    top_k: int
    block: int
    scale: float
    # Addresses.
    queries: int
    keys: int
    values: int
    output: int
    sinks: int
    slots: int
    selected: int
    counts: int

class AttentionKernels:
    def __init__(self, device: Device, precision: Precision, threads: int, stream: int, /) -> None: ...
    def run(self, call: AttentionCall, /) -> None: ...

class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    spliced_tokens: int
    fallback: Fallback
    cache_bytes: int
    prefill_seconds: float
    decode_seconds: float
    drafted_tokens: int
    accepted_tokens: int

class ReusedRange:
    first: int
    end: int
    spliced: bool

class Update:
    reused: list[ReusedRange]
    prefilled_tokens: int
    prompt_logprobs: list[ScoredToken]
    tokens: list[ScoredToken]
    guesses: list[int]
    finish_reason: FinishReason | None
    usage: Usage

class Generation:
    def next(self, timeout_ms: int) -> Update | None: ...
    def allow(self, mask: bytes, after_guesses: Sequence[bytes]) -> None: ...
    def missing(self, timeout_ms: int) -> list[Positions] | None: ...
    def supply(self, first: int, pages: bytes) -> None: ...
    def stop_waiting(self) -> None: ...
    def finish_at(self, completion_tokens: int) -> None: ...
    def cancel(self) -> None: ...

class EngineInfo:
    device: Device
    device_name: str
    dtype: Precision
    reuse: Reuse
    vocab_size: int
    max_context: int
    cache_capacity: int
    weight_bytes: int
    overlap: int | None
    why_not_cuda: str
    eos_tokens: list[int]

class SkippingStats:
    depths: list[int]
    requested_fallbacks: int
    low_confidence_fallbacks: int
    out_of_range_fallbacks: int
    drifting: bool

class EngineStats:
    skipping: SkippingStats
    running: int
    waiting: int
    cache_tokens: int
    preemptions: int
    awaiting_repair: int
    missed_splice: int

class Engine:
    def __init__(self, options: EngineOptions) -> None: ...
    def submit(self, request: Request) -> Generation: ...
    def info(self) -> EngineInfo: ...
    def stats(self) -> EngineStats: ...
    def close(self) -> None: ...

class Positions:
    first: int
    end: int

class Pages:
    positions: Positions
    data: bytes

class Prefiller:
    weight_bytes: int
    def __init__(self, options: EngineOptions) -> None: ...
    def begin(self, ids: array[int], first: int) -> None: ...
    def next(self) -> Pages | None: ...

class Cost:
    cache_bytes: int
    demand_flops: float
    exit_flops: float
    all_flops: float
    decode_weight_bytes: int
    decode_cache_bytes: int
    weight_bytes: int
    expert_bytes: int
    active_expert_bytes: int
    total_parameters: int
    active_parameters: int

class CostReport:
    model: Cost
    full_attention: Cost
    with_policy: Cost | None
    max_context: int

class DeviceLimits:
    flops_per_second: float
    bytes_per_second: float

def estimate_cost(options: EngineOptions, context: int) -> CostReport: ...
def free_memory(options: EngineOptions) -> int: ...
def measure_limits(options: EngineOptions) -> DeviceLimits: ...

class FamilyInfo:
    model_type: str
    models: str

def supported_families() -> list[FamilyInfo]: ...
def gguf_settings(path: str) -> str: ...
def preset_names() -> list[str]: ...
def quantize_checkpoint(
    model: str, output: str, formats: WeightFormats, progress: Callable[[int, int], None]
) -> None: ...

class PrunePattern(enum.Enum):
    two_of_four = 0
    four_of_eight = 1
    channel = 2
    block = 3

class PruneOptions:
    pattern: PrunePattern
    sparsity: float
    int4: bool
    dense: bool

def prune_checkpoint(
    engine: EngineOptions,
    samples: list[list[int]],
    output: str,
    options: PruneOptions,
    measuring: Callable[[int, int], None],
    writing: Callable[[int, int], None],
) -> None: ...

SHORTEST_PASSAGE: int
MOST_TIMING_NOISE: float

class Passage:
    def __init__(self, tokens: list[int], hard: bool, /) -> None: ...

class Fact:
    def __init__(self, cue: list[int], answer: list[int], /) -> None: ...

class CalibrationOptions:
    fitting: list[Passage]
    trying: list[Passage]
    checking: list[Passage]
    max_loss: float
    max_retrieval_loss: float
    facts: list[Fact]
    reply_tokens: int
    model_name: str
    start: str
    output: str

class Trial:
    method: str
    setting: str
    held_out: bool
    perplexity: float
    loss: float
    retrieval: float
    first_token_seconds: float
    token_seconds: float
    speedup: float
    noise: float
    seconds_left: float
    chosen: bool

class CalibrationData:
    dataset: str
    sample_count: int

def calibrate(
    engine: EngineOptions, options: CalibrationOptions, progress: Callable[[Trial, int, int], None], /
) -> list[Trial]: ...
def calibration_data(policy: str, /) -> CalibrationData: ...

class BenchOptions:
    """Its fields are set by name."""

def run_benchmark(engine: EngineOptions, options: BenchOptions, /) -> str: ...
