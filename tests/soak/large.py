"""A client that sends statements of many megabytes."""

import threading
from hashlib import md5

from soak.client import Client
from support.wire import SYNC, close, extended, parse, run

SMALLEST, LARGEST = 2 << 20, 12 << 20
FORMS = ("query", "parse", "bind", "do_blocks")
BLOCKS = 500
BLOCK = """do $$ begin
    perform set_config('soak.length', (current_setting('soak.length')::int + length('{}'))::text, true); end $$;"""


class Loader(Client):
    """It sends one statement at a time, which is within memory_budget, so error 53200 is a failure."""

    def send_each_form(self):
        self._sent = threading.Event()
        self._visit(self._sent)
        self.record.check("errors", self._sent.is_set(), f"{self.name} did not get through its large statements")

    def step(self):
        sizes = [LARGEST, *(self.dice.randint(SMALLEST, LARGEST // 2) for _ in FORMS[1:])]
        for form, size in zip(self.dice.sample(FORMS, len(FORMS)), sizes, strict=True):
            getattr(self, f"_send_{form}")(self.dice.randbytes(size // 2).hex())
            self.check_session()
            self.record.count("large statements", form)
        self._sent.set()

    def _send_query(self, text):
        self.expect("its large query's reply", self.wire.rows(f"select md5('{text}')"), [[_md5(text)]])

    def _send_parse(self, text):
        self.ask(parse("large", f"select md5('{text}'), $1::text"), SYNC)
        for token in (self.token(), self.token()):  # each may be on a connection that has to parse it again
            self.expect("its large statement's reply", self.ask(run("large", token), SYNC), [[_md5(text), token]])
        self.ask(close("large"), SYNC)

    def _send_bind(self, text):
        rows = self.ask(extended("select $1::text", text), SYNC)
        self.expect("its large parameter's digest", [[*map(_md5, row)] for row in rows], [[_md5(text)]])

    def _send_do_blocks(self, text):
        """The last block changes the session, which pgweir can know only by reading to the end."""
        size, tenant = len(text) // BLOCKS, self.label()
        blocks = "".join(BLOCK.format(text[at * size : (at + 1) * size]) for at in range(BLOCKS))
        last = f"do $$ begin perform set_config('soak.tenant', '{tenant}', false); end $$"
        sql = f"begin; set local soak.length = 0; {blocks} {last}; show soak.length; commit"
        self.expect("the length that its DO blocks added up", self.wire.rows(sql), [[str(size * BLOCKS)]])
        self.session["tenant"] = tenant


def _md5(text):
    return md5(text.encode()).hexdigest()
