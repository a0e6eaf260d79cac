"""The paper's studies, as the `torch-spahm` command runs them. The command is their interface."""

__all__: list[str] = []
