"""A request that is not served. Each front end words it in its own protocol."""


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        """As in HTTP."""
        self.code = code
