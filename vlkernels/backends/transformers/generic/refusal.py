"""The error for a model, or a call of it, that the generic path cannot run exactly."""


class UnsupportedModel(ValueError):
    """It names the model, the reason and the next step."""

    def __init__(self, model: str, reason: str, fix: str = "train it without vlkernels") -> None:
        super().__init__(model, reason, fix)
        self.reason = reason

    def __str__(self) -> str:
        return "vlkernels cannot share a prompt on {}: {}; {}".format(*self.args)
