"""Seeded random message sequences, compared with a direct connection."""

import os
import random

import pytest

from support.twin import compare
from support.wire import FLUSH, SYNC, bind, close, describe, execute, parse, query

CLIENTS, BYSTANDERS = 3, 2
SEEDS = range(int(os.environ.get("PGWEIR_TEST_SEEDS", "25")))
NAMES = ["", "", "a", "b", "c"]
PORTALS = ["", "", "", "p"]
TEXTS = [
    "select 1",
    "select 2",
    "",
    "selekt",
    "select 1 / (random() * 0)::int",
    "select generate_series(1, 3)",
    "table shapes",
    "insert into log values (1)",
    "select count(*) from log",
    "show work_mem",
    "begin",
    "commit",
    "rollback",
    "copy shapes to stdout",
]


@pytest.fixture(scope="module")
def proxy(module_rig):
    return module_rig.serve(pool_size=CLIENTS + BYSTANDERS, max_prepared_statements=3)


def request(dice):
    name, portal, text = dice.choice(NAMES), dice.choice(PORTALS), dice.choice(TEXTS)
    choices = [
        (6, parse(name, text)),
        (3, close(name) + parse(name, text)),
        (8, bind(name, portal=portal) + execute(portal, dice.choice([0, 0, 2]))),
        (2, bind(name) + describe("", b"P")),
        (2, describe(name)),
        (1, execute(portal)),
        (1, close(name)),
        (1, close(portal, b"P")),
        (2, query(text)),
        (0.2, query("deallocate all")),
        (1, FLUSH),
        (6, SYNC),
    ]
    weights, requests = zip(*choices, strict=True)
    return dice.choices(requests, weights)[0]


def batches(dice):
    """With no simple query in the batch of an Execute: that leaves a PostgreSQL 18 backend in a broken state."""
    sent, executed = b"", False
    for _ in range(dice.randint(1, 7)):
        following = request(dice)
        if executed and following.startswith(b"Q"):
            following = SYNC + following
        executed = not following.startswith(SYNC) and (executed or b"E\0\0\0" in following)
        sent += following
    return sent + SYNC


@pytest.mark.parametrize("seed", SEEDS)
def test_random_sequences(module_rig, proxy, seed):
    def scenario(stage):
        dice = random.Random(seed)
        clients = [stage.client(options=f"-cwork_mem={5 + n % 2}MB") for n in range(CLIENTS)]
        bystanders = [stage.client() for _ in range(BYSTANDERS)]
        for _ in range(120):
            dice.choice(bystanders).sql(dice.choice(["begin", "rollback"]))
            requests = batches(dice)
            stage.note(requests)
            dice.choice(clients).talk(requests)

    compare(module_rig, proxy, scenario)
