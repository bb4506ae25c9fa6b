"""An installation whose roles each run by their own command, as they do on many hosts."""

import subprocess
from contextlib import suppress

import psutil

from tests.stack import Stack, wait_for

SHARED = {"SECRET_KEY": "for-tests-only-" * 5, "LINK_SECRET": "a-link-secret-for-tests-only-" * 2}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Fleet(Stack):
    """Each role has a name, which is also its host's, and a home of its own."""

    def __init__(self, folder, **settings):
        super().__init__(folder, **SHARED | settings)
        self.roles = {}

    def launch(self, name, *arguments, inside=(), env=None, **settings):
        own = {"HOST_NAME": name, "HOME": self.folder / "homes" / name} | settings
        env = self.env | {f"BATCHWRIGHT_{k}": str(v) for k, v in own.items()} | (env or {})
        with (self.folder / f"{name}.log").open("a") as log:
            command = [*inside, *self.command_line(*arguments)]
            self.roles[name] = psutil.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self.roles[name]

    def family(self, name):
        """Its own processes, and its replicas."""
        everyone = [self.roles[name], *self.roles[name].children(recursive=True)]
        own, replicas = [], []
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                (replicas if "workers.runtime" in process.cmdline() else own).append(process)
        return own, replicas

    def kill(self, *names):
        """kill -9 of all their own processes. Returns their replicas, which get no signal."""
        families = [self.family(name) for name in names]
        for process in (process for own, _ in families for process in own):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for name in names:
            self.roles.pop(name).wait()
        return [replica for _, replicas in families for replica in replicas]

    def end(self, *names):
        """SIGTERM. Returns their exit statuses."""
        ending = [self.roles.pop(name) for name in names]
        for process in ending:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        return [process.wait(90) for process in ending]

    def stop(self):
        self.end(*self.roles)

    def replicas(self, pool):
        """The hosts of its ready replicas, by their process ids."""
        rows = self.get(f"pools/{pool}/replicas/")["results"]
        return {row["pid"]: row["host"] for row in rows if row["state"] == "ready"}

    def wait_on(self, pool, *hosts, timeout_s=120):
        """Until the pool's ready replicas are on just these hosts."""

        def placed():
            replicas = self.replicas(pool)
            return replicas if sorted(replicas.values()) == sorted(hosts) else None

        return wait_for(placed, timeout_s, f"{pool} to run on {', '.join(hosts)}")

    @property
    def output(self):
        logs = sorted(self.folder.glob("*.log"))
        return "".join(f"--- {log.stem}\n{log.read_text()}" for log in logs)
