"""Compiles the modules that every transaction runs through, and on Linux the native transport.

PGWEIR_NO_COMPILE=1 builds without either, and PGWEIR_OPT_LEVEL=0 builds a slower pgweir sooner.
"""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

# A class that inherits from a compiled one must be compiled too.
HOT = [
    "catalog/cache.py",
    "client/catalog_check.py",
    "client/connection.py",
    "client/info.py",
    "client/listen_handover.py",
    "client/prepare_server.py",
    "client/release.py",
    "client/release_callbacks.py",
    "client/state.py",
    "client/timeouts.py",
    "databases/connector.py",
    "databases/host_pool.py",
    "databases/hosts.py",
    "databases/listen.py",
    "databases/settings_check.py",
    "limits/allocator.py",
    "limits/cap.py",
    "limits/permits.py",
    "limits/rebalance.py",
    "limits/shares.py",
    "login/limits.py",
    "login/repeat.py",
    "login/sessions.py",
    "memory/budget.py",
    "net/clock.py",
    "net/link.py",
    "net/poller.py",
    "net/shared_times.py",
    "net/socket_link.py",
    "net/stream.py",
    "net/tls_link.py",
    "pool/*.py",
    "protocol/*.py",
    "relay/*.py",
    "rewrite/*.py",
    "routing/*.py",
    "server/catalog_query.py",
    "server/connection.py",
    "server/guarded_switch.py",
    "server/internal_query.py",
    "session/*.py",
    "sql/*.py",
    "wire/backend.py",
    "wire/framing.py",
    "wire/frontend.py",
]
# Without these, every call between two compiled functions goes through the dynamic linker's table.
DIRECT_CALLS = ["-fno-semantic-interposition", "-fno-plt", "-fvisibility=hidden"] if sys.platform == "linux" else []
# The generated C is one file. With this, GCC optimises its parts on every core.
IN_PARALLEL = ["-flto=auto"] if "gcc" in os.environ.get("CC", sysconfig.get_config_var("CC") or "") else []
# pip runs this file for these too, and generating the C takes most of a minute.
METADATA_COMMANDS = {"dist_info", "egg_info", "sdist"}


def compiled_modules() -> list[Extension]:
    from mypyc.build import mypycify  # noqa: PLC0415

    paths = [str(path) for pattern in HOT for path in sorted(Path("proxy/pgweir").glob(pattern))]
    paths = [path for path in paths if not path.endswith("__init__.py")]
    level = os.environ.get("PGWEIR_OPT_LEVEL", "2")
    library, *stubs = mypycify(paths, group_name="pgweir.native", opt_level=level, debug_level="0")
    library.extra_compile_args = [*library.extra_compile_args, *DIRECT_CALLS, *IN_PARALLEL]
    library.extra_link_args = [*library.extra_link_args, *IN_PARALLEL]
    return [library, *stubs]


def extensions() -> list[Extension]:
    headers = [str(path) for path in Path("proxy/pgweir/net").glob("*.h")]
    epoll_loop = Extension("pgweir.net.epoll_loop", ["proxy/pgweir/net/epoll_loop.c"], depends=headers)
    compiled = compiled_modules() if METADATA_COMMANDS.isdisjoint(sys.argv) else []
    return [*compiled, epoll_loop] if sys.platform == "linux" else compiled


setup(
    ext_modules=[] if os.environ.get("PGWEIR_NO_COMPILE") else extensions(),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
