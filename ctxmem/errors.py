"""What ctxmem raises. An outage is none of these: it is a miss."""


class Error(Exception):
    """The base of every ctxmem error."""


class UsageError(Error):
    """The caller made a mistake."""


class DeniedError(UsageError):
    """The caller is known, and may not do that."""


class ConnectError(Error):
    """No node could be reached, or it refused the client."""
