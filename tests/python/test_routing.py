"""The cluster's decisions, without Ray."""

import random
import subprocess
import sys
from array import array
from dataclasses import replace
from pathlib import Path

import pytest

from hysparse.cluster.pieces import LONGEST_PIECE, SHORTEST_PIECE, pieces_of
from hysparse.cluster.placements import Placements, Route, blocks_of
from hysparse.options import EngineOptions


def tokens(seed, length, vocabulary=50_000):
    return array("i", random.Random(seed).choices(range(vocabulary), k=length))


class Fleet:
    def __init__(self, replicas="abc", reuse="full", capacity=10**6, max_batch=64):
        self.replicas, self._reuse, self._limits = list(replicas), reuse, (capacity, max_batch, 1024)
        self._placements, self._sent = Placements(), 0

    def send(self, prompt, salt="", ends=True):
        self._sent += 1
        route = Route(blocks_of(prompt, salt, self._reuse), *self._limits)
        chosen = self._placements.place(str(self._sent), route, self.replicas)
        if ends:
            self._placements.release(str(self._sent), chosen)
        return chosen


@pytest.mark.parametrize("seed", range(20))
def test_contexts_spread_and_come_back_however_edited(seed):
    fleet, choose = Fleet(), random.Random(seed)
    contexts = [tokens(seed * 10 + index, 4000, choose.choice([26, 50_000])) for index in range(6)]
    homes = [fleet.send(context) for context in contexts]
    assert sorted(homes) == list("aabbcc")
    for turn in range(40):
        index = choose.randrange(6)
        first = choose.choice([0, len(contexts[index]), choose.randrange(3000)])
        contexts[index][first : first + choose.randrange(200)] = tokens(f"{seed}/{turn}", choose.randrange(400))
        assert fleet.send(contexts[index]) == homes[index]


@pytest.mark.parametrize(
    ("reuse", "salt", "start", "returns"),
    [
        ("full", "", [1], True),
        ("prefix", "", [], True),
        ("prefix", "", [1], False),
        ("full", "x", [], False),
        ("off", "", [], False),
    ],
)
def test_only_what_a_replica_could_reuse_draws_a_request(reuse, salt, start, returns):
    fleet, context = Fleet(reuse=reuse), tokens(0, 4000)
    home = fleet.send(context, ends=False)
    assert (fleet.send(array("i", start) + context + tokens(1, 100), salt) == home) == returns


@pytest.mark.parametrize(("max_batch", "at_home"), [(64, 8), (3, 3)])
def test_an_overloaded_replica_is_passed_over(max_batch, at_home):
    fleet = Fleet("ab", max_batch=max_batch)
    chosen = [fleet.send(tokens(0, 4000), ends=False) for _ in range(2 * at_home)]
    assert chosen == ["a"] * at_home + ["b"] * at_home


def test_a_common_system_prompt_does_not_leave_caches_empty():
    fleet = Fleet("ab", capacity=50_000)
    chosen = [fleet.send(tokens(0, 3000) + tokens(1 + agent, 1000)) for agent in range(80)]
    assert min(chosen.count("a"), chosen.count("b")) > 30


def test_evicted_contexts_and_lost_replicas_are_forgotten():
    fleet, context = Fleet("a", capacity=5000), tokens(0, 4000)
    for each in (context, tokens(1, 5000)):
        fleet.send(each)
    fleet.replicas = ["a", "b"]
    assert fleet.send(context) == "b"
    fleet.replicas = ["a"]
    assert fleet.send(context) == "a"


@pytest.mark.parametrize("seed", range(50))
def test_pieces_cover_the_long_gaps_exactly(seed):
    choose = random.Random(seed)
    cuts = sorted(choose.sample(range(choose.choice([10_000, 2_000_000])), 6))
    gaps, overlap = [range(*cuts[index : index + 2]) for index in (0, 2, 4)], choose.choice([0, 254, 1524])
    pieces = pieces_of(gaps, overlap, choose.randint(1, 8))
    shortest = max(SHORTEST_PIECE, 2 * overlap)
    assert all(shortest <= len(piece) <= 1.5 * LONGEST_PIECE + 1 for piece in pieces)
    for gap in gaps:
        inside = [piece for piece in pieces if piece.start in gap]
        starts, stops = [piece.start for piece in inside], [piece.stop for piece in inside]
        assert [*starts, gap.stop] == [gap.start, *stops] if len(gap) >= shortest else not inside


def test_workers_get_equal_shares_unless_the_model_allows_no_pieces():
    assert [len(piece) for piece in pieces_of([range(2**20)], 1524, 8)] == [2**17] * 8
    assert [len(piece) for piece in pieces_of([range(300_000)], 254, 2)] == [75_000] * 4
    assert pieces_of([range(100, 9000)], None, 4) == [range(100, 9000)]
    assert pieces_of([range(6000, 9000)], None, 4) == [], "a worker would repeat more than it adds"


def test_workers_get_whole_paths_but_bundled_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine").mkdir()
    named = EngineOptions(student=Path("smollm3-3b-student"), policy=Path("smollm3-3b"))
    shared = replace(named, model="mine", lora=Path("mine"), cache_dir=Path("new")).with_whole_paths()
    assert shared == replace(named, model=f"{tmp_path}/mine", lora=tmp_path / "mine", cache_dir=tmp_path / "new")


def test_without_ray_the_command_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; from hysparse.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", "--port", "0", "--replicas", "2", "--model", "needle-4m"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "hysparse[cluster]" in done.stderr and done.stderr.count("\n") == 1
