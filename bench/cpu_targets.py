"""The bundled model's prefill on the CPU, against its targets. Takes about two minutes on two cores.

python bench/cpu_targets.py
"""

import dataclasses
import sys

from cpu_measure import MB, in_fresh_process, run_engine, verdict

from hysparse import EngineOptions, _native
from hysparse.options import BUNDLED_MODEL

OPTIONS = EngineOptions(model="needle-4m", device="cpu", reuse="off", threads=2)
K = 1024


def best_seconds(length: int, repeats: int, **changes: object) -> float:
    runs = run_engine(dataclasses.replace(OPTIONS, **changes), length, repeats=repeats)
    return min(run.prefill_seconds for run in runs)


def library_flops_per_second() -> float:
    return _native.measure_limits(OPTIONS.to_native(BUNDLED_MODEL)).flops_per_second


def main() -> int:
    short = best_seconds(128 * K, 2)
    (long,) = run_engine(OPTIONS, K * K)
    useful = _native.estimate_cost(OPTIONS.to_native(BUNDLED_MODEL), K * K).model.demand_flops / long.prefill_seconds
    allowed = long.weight_bytes + long.cache_bytes + 300 * MB
    library = in_fresh_process(library_flops_per_second)
    exit_and_demand = best_seconds(64 * K, 1, prefill="exit"), best_seconds(64 * K, 2)
    results = [
        verdict("prefill of 1M : of 128k", (long.prefill_seconds, short), "s", high=9),
        verdict("exit : demand, at 64k", exit_and_demand, "s", low=10),
        verdict("useful work at 1M : oneDNN's product", (useful / 1e9, library / 1e9), "GFLOP/s", low=0.5),
        verdict("one thread : two, at 128k", (best_seconds(128 * K, 2, threads=1), short), "s", low=1.7),
        verdict("peak at 1M : weights + cache + 300 MB", (long.peak_bytes / MB, allowed / MB), "MB", high=1),
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
