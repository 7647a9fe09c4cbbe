from typing import Literal

ErrorKind = Literal["invalid_argument", "checkpoint", "context_length", "out_of_memory", "queue_full", "device"]


class Error(Exception):
    """Every failure of the library. The message is one line that names the cause."""

    def __init__(self, message: str, kind: ErrorKind = "invalid_argument") -> None:
        super().__init__(" ".join(message.splitlines()))
        self.kind = kind
