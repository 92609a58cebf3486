"""Errors that stop a node. Each message is one line that names the cause."""


class StartError(Exception):
    """The node cannot start with its current configuration."""


class DivergenceError(Exception):
    """This node and its leader have applied different entries. An operator must choose one side."""

    def __init__(self, path: str, evidence: str) -> None:
        super().__init__(
            f"{path} has diverged from the cluster: {evidence}, as happens after an old copy of a "
            "data directory has voted. Each side may hold acknowledged writes that the other "
            "lacks, so keep this directory. To continue with its data, stop all nodes and run "
            f"`tidelog recover {path}`; to continue with the leader's, replace this node"
        )


class ApplyError(Exception):
    """A committed log entry cannot be applied. A restart would fail on it again."""

    def __init__(self, index: int, cause: BaseException) -> None:
        super().__init__(
            f"log entry {index} cannot be applied: {cause!r}. If every node stops on it, "
            f"run `tidelog recover DIR --skip-entry {index}` on one node's data directory"
        )
        self.index = index


class CorruptionError(Exception):
    """A file in the data directory is missing, truncated or modified."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path} is damaged: {problem}")
        self.path = path
