"""What the command line sets for every row."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    ratios: list[float]
    """Each is a model's size, relative to the GPU memory that its weights may use."""
    tokens: int
    repeats: int
    tunes_decoding: bool
    is_tiny: bool
    prints_profiles: bool

    @property
    def short_tokens(self) -> int:
        """The length of a prompt whose computation cannot hide the copy of the weights."""
        return min(self.tokens, 512)

    def excess_bytes(self, model_bytes: int) -> int:
        """What does not fit at the first ratio."""
        return model_bytes - budget_for(model_bytes, self.ratios[0])


def budget_for(model_bytes: int, ratio: float) -> int:
    return int(model_bytes / ratio)
