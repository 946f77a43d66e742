"""What a run tells its user about its split."""

from dataclasses import dataclass, field


@dataclass
class SplitNotes:
    origin: str = ""  # where the validation images come from; empty if they were given
    left_out: dict[str, int] = field(default_factory=dict)  # counts of images, by reason
    cautions: list[str] = field(default_factory=list)
    listed: int = 0  # all the images that the data held when the run started

    def sentences(self, more_left_out: dict[str, int]) -> str:
        counts = [f"{count:,} {reason}" for reason, count in sorted((self.left_out | more_left_out).items()) if count]
        return (f" Left out: {'; '.join(counts)}." if counts else "") + "".join(f" {text}" for text in self.cautions)
