"""The exceptions that ctxmem raises. An outage during a call raises none: it is a miss."""


class Error(Exception):
    """The base of every ctxmem error."""


class UsageError(Error):
    """The caller made a mistake."""


class DeniedError(UsageError):
    """The caller is authenticated, but lacks the permission."""


class ConnectError(Error):
    """No node could be reached, or it refused the client."""
