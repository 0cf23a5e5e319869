"""The fuzz target for connection URLs."""

from fuzz.targets import target
from pgweir.config.url import read_url


@target(
    "postgresql+psycopg://u:p@/d?host=a:1&host=b:2&options=-c+a%3Db&keepalives_idle=5&gssencmode=disable",
    "postgresql://u:p@a:1,[::1]/d?sslmode=require&tcp_user_timeout=100&requiressl=1",
    "postgres:///d?host=/run/a,/run/b&port=1&user=u&fallback_application_name=x",
)
def url(data):
    try:
        found = read_url(data.decode(errors="surrogateescape"))
    except ValueError as error:
        assert type(error) is ValueError  # any other kind would not be one of pgweir's messages
        return False
    assert len(found.servers) == len(found.addresses) > 0
    assert not any(b"\0" in value for _, value in found.parameters)
    return True
