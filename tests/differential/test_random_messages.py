"""Seeded random message sequences, compared with a direct connection."""

import contextlib
import os
import random

import pytest

from support.replicas import Replicas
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


@pytest.fixture(scope="module")
def routed():
    with contextlib.ExitStack() as stack:
        rig = Replicas(stack)
        yield (
            rig,
            rig.follow(read_routing="selects", read_your_writes="off", pool_size=CLIENTS, max_prepared_statements=3),
        )


def request(dice, texts):
    name, portal, text = dice.choice(NAMES), dice.choice(PORTALS), dice.choice(texts)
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


def batches(dice, texts=TEXTS):
    """With no simple query in the batch of an Execute: that leaves a PostgreSQL 18 backend in a broken state."""
    sent, executed = b"", False
    for _ in range(dice.randint(1, 7)):
        following = request(dice, texts)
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


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_random_sequences_with_reads_routed(routed, seed):
    rig, proxy = routed

    def scenario(stage):
        rig.admin.rows("create view ticket as select nextval('tickets')")
        rig.catch_up()
        dice, reads = random.Random(seed), proxy.metric("pgweir_routed_reads_total", to="standby")
        clients = [stage.client(options=f"-cwork_mem={5 + n % 2}MB") for n in range(CLIENTS)]
        for number in range(200):
            # A standby remembers that it has refused a text, so each is new.
            texts = [*(each for each in TEXTS if "count" not in each), f"table ticket -- {seed} {number}"]
            text, name = dice.choice(texts + ["begin read only"] * 4), dice.choice(NAMES)
            plain = [query(text), close(name) + parse(name, text) + bind(name) + execute() + SYNC, b""]
            requests = dice.choice(plain) + dice.choice([b"", b"", batches(dice, texts)])
            stage.note(requests)
            dice.choice(clients).talk(requests)
        for client in clients:
            client.sql("commit")
        stage.note(rig.admin.value("select count(*) from log"))
        # After a retry, executing BEGIN's portal again fails because it is gone, not because it is done.
        stage.transcript[:] = [
            ("E", "ERROR", "34000") if each == ("E", "ERROR", "55000") else each for each in stage.transcript
        ]
        assert not stage.pooled or proxy.metric("pgweir_routed_reads_total", to="standby") > reads

    compare(rig, proxy, scenario)
