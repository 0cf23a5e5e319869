"""The faults. Each returns when it is over. Cancels are the Canceller's, and never stop."""

from soak.fleet import CAP
from soak.forwarder import HEADER, Mishap
from soak.servers import OBSERVER
from support.rig import eventually
from support.wire import PATIENCE

OFFSETS = [offset for offset in range(1 - HEADER, HEADER) if offset]
STALLS = (0.1, 0.5, 1.2, 2.5)  # the longer ones outlast a member's lease, and a probe's timeout
AT_ONCE = 4


class Faults:
    def __init__(self, dice, servers, fleet, crowd, counter):
        self._dice, self._servers, self._fleet, self._crowd, self._counter = dice, servers, fleet, crowd, counter
        self.all = [
            *(self.kill_clients, self.kill_backends, self.kill_worker),
            *(self.restart_primary, self.restart_standby, self.fail_over),
            *(self.stall_clients, self.stall_servers, self.cut_clients, self.cut_servers),
            *(self.reload, self.pause),
        ]

    def kill_clients(self):
        victims = self._dice.sample(self._crowd.clients, 2 * AT_ONCE)
        eventually(lambda: sum(each.kill() for each in victims))

    def kill_backends(self):
        """Any of pgweir's: probes, listeners and control connections too."""
        sql = f"""select count(pg_terminate_backend(pid)) from (
            select pid from pg_stat_activity where backend_type = 'client backend' and application_name <> '{OBSERVER}'
            order by md5(pid || ' {self._dice.random()}') limit {AT_ONCE}) victims"""
        for host in (self._servers.primary, self._dice.choice(self._servers.standbys)):
            eventually(lambda: host.value(sql) != "0")  # noqa: B023

    def kill_worker(self):
        """Never the oldest worker, whose memory is checked for leaks."""
        instance = max(self._fleet, key=lambda each: each.workers)
        victim = instance.worker_processes()[-1]
        self._counter.note_killed(victim)
        victim.kill()
        eventually(lambda: not victim.is_running())
        # No scrape here: the parent keeps a dead worker's last metrics for an hour, which would look like a leak.
        with instance.console() as console:
            eventually(lambda: len(console.rows("show workers")) == instance.workers)

    def restart_primary(self):
        self._servers.restart(self._servers.primary, crash=self._dice.random() < 0.5)

    def restart_standby(self):
        self._servers.restart(self._dice.choice(self._servers.standbys), crash=self._dice.random() < 0.5)

    def fail_over(self):
        self._servers.fail_over()

    def stall_clients(self):
        self._interrupt(self._fleet, self._dice.choice(STALLS))

    def stall_servers(self):
        self._interrupt(self._busy_hosts(), self._dice.choice(STALLS))

    def cut_clients(self):
        self._interrupt(self._fleet, None)

    def cut_servers(self):
        self._interrupt(self._busy_hosts(), None)

    def reload(self):
        """A change of max_prepared_statements retires every connection."""
        for instance in self._fleet:
            size, statements = self._dice.randint(CAP // 2, CAP), self._dice.randint(4, 40)
            instance.write_config(pool_size=size, max_prepared_statements=statements)
            with instance.console() as console:
                console.rows("reload")

    def pause(self):
        instance = self._dice.choice(self._fleet)
        with instance.console() as console:
            console.rows("pause")
            eventually(lambda: console.rows("show waiters"))
            console.rows("resume")

    def _busy_hosts(self):
        return self._servers.primary, self._dice.choice(self._servers.standbys)

    def _interrupt(self, places, stall):
        mishaps = []
        for place in places:
            for number in range(AT_ONCE):
                mishaps.append(Mishap(number % 2 == 0, self._dice.choice(OFFSETS), stall))
                place.forwarder.arrange(mishaps[-1])
        assert all(each.over.wait(PATIENCE) for each in mishaps), "there was no traffic to interrupt"
